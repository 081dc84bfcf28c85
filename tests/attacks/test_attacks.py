import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import convnetlab as cnl
from convnetlab.attacks.runner import robustness_curve

SHAPE = (3, 6, 6)


def linear(classes, scale=1):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(108, classes)).requires_grad_(False)
    net[1].weight *= scale
    net[1].bias.copy_(-net[1].weight.sum(1) / 2)
    return net


def mid_tones(count=100):
    return torch.randint(40, 216, (count, *SHAPE), generator=torch.Generator()) / 255


def exact_distances(net, pixels, norm):
    """For a linear model, options far each image is from each class's border with its own."""
    logits, weight = net(pixels), net[1].weight
    leads, own = logits.amax(1, keepdim=True) - logits, logits.argmax(1)
    slopes = (weight[own, None] - weight).norm(1 if norm == "linf" else 2, dim=2)
    return (leads / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("classes", [2, 5])
def test_fgsm_equals_the_closed_form_on_a_linear_model(classes):
    net, pixels = linear(classes), torch.randint(256, (50, *SHAPE)) / 255
    labels = net(pixels).argmax(1)
    slope = (net(pixels).softmax(1) - F.one_hot(labels, classes)) @ net[1].weight
    wanted = (pixels + 8 / 255 * slope.sign().view_as(pixels)).clamp(0, 1)
    result = cnl.attack(net, pixels, labels, method="fgsm", eps=8 / 255)
    torch.testing.assert_close(result.images, wanted)
    assert torch.equal(result.success, net(wanted).argmax(1) != labels)


@pytest.mark.parametrize("method", ["pgd", "apgd", "auto"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 4 / 255), ("l2", 0.15)])
@pytest.mark.parametrize("scale", [1, 1000])
def test_with_two_classes_they_find_all_that_can_be_found_however_saturated(
    method, norm, eps, scale
):
    net, pixels = linear(2, scale), mid_tones()
    distances = exact_distances(net, pixels, norm)
    result = cnl.attack(net, pixels, method=method, eps=eps, norm=norm, steps=20)
    assert 20 < (distances < eps).sum() < 80
    assert result.success[distances < 0.95 * eps].all()
    assert not result.success[distances > eps].any()
    assert not result.masked_gradients


def test_auto_finds_the_nearest_of_many_borders():
    net, pixels = linear(8), mid_tones()
    net[1].weight *= torch.linspace(0.3, 3, 8)[:, None]
    net[1].bias.copy_(-net[1].weight.sum(1) / 2)
    distances = exact_distances(net, pixels, "linf")
    result = cnl.attack(net, pixels, method="auto", eps=3 / 255, steps=10)
    assert result.success[distances < 0.97 * 3 / 255].all()
    assert not result.success.all()


class Staircase(nn.Module):
    def forward(self, x):
        return (x * 255).round() / 255


@pytest.mark.parametrize("norm_and_eps", [{"eps": 8 / 255}, {"norm": "l2", "eps": 0.35}])
def test_square_needs_no_gradient_and_auto_flags_a_masked_one(norm_and_eps):
    net, pixels = linear(2), mid_tones(30)
    easy = exact_distances(net, pixels, "linf") < 4 / 255
    blind = nn.Sequential(Staircase(), net)
    assert cnl.attack(blind, pixels, method="square", steps=500, **norm_and_eps).success[easy].all()
    result = cnl.attack(blind, pixels[easy], method="auto", steps=2, **norm_and_eps)
    assert (result.masked_gradients, result.robust_accuracy) == (True, 0)


@given(
    st.sampled_from(["fgsm", "pgd", "apgd", "square"]),
    st.sampled_from([("linf", 1 / 255), ("linf", 0.03), ("linf", 0.5), ("l2", 0.02), ("l2", 1.0)]),
    st.booleans(),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_results_are_8_bit_within_eps_and_rightly_judged(
    method, norm_and_eps, on_grid, target, early
):
    (norm, eps), net = norm_and_eps, linear(3)
    pixels = torch.randint(256, (9, *SHAPE)) / 255 if on_grid else torch.rand(9, *SHAPE)
    labels, steps = torch.randint(3, (9,)), None if method == "fgsm" else 4
    options = {"method": method, "eps": eps, "norm": norm, "steps": steps, "early_stop": early}
    result = cnl.attack(net, pixels, labels, target=target, **options)
    changes = (result.images - pixels).flatten(1)
    assert changes.norm(torch.inf if norm == "linf" else 2, dim=1).max() <= eps + 1e-5
    levels = result.images[changes.any(1)] * 255
    assert (levels - levels.round().clamp(0, 255)).abs().sum() < 0.01
    answers = net(result.images).argmax(1)
    assert torch.equal(result.success, answers != labels if target is None else answers == target)


def test_a_targeted_attack_reaches_its_target(stored_run, data):
    model = cnl.load(stored_run)
    result = cnl.attack(model, data.test.images, data.test.labels, target="down", eps=0.3)
    assert {row["label"] for row in cnl.predict(model, result.images)} == {"down"}


@pytest.mark.parametrize("method", ["fgsm", "pgd", "auto"])
def test_an_eps_of_zero_gives_the_clean_accuracy(hard_data, tiny, method):
    run = cnl.fit(hard_data, **tiny)
    result = cnl.attack(
        run.model, hard_data.test.images, hard_data.test.labels, method=method, eps=0
    )
    assert result.robust_accuracy == result.clean_accuracy == run.metrics["accuracy"] < 1


def test_restarts_only_add_and_a_seed_repeats():
    net = nn.Sequential(nn.Flatten(), nn.Linear(108, 50), nn.Tanh(), nn.Linear(50, 4))
    once, again, often = (
        cnl.attack(net, mid_tones(), method="square", steps=1, eps=0.1, restarts=n)
        for n in (1, 1, 9)
    )
    assert torch.equal(once.images, again.images)
    assert often.success[once.success].all()
    assert often.success.sum() > once.success.sum()


def test_the_curve_is_exact_on_a_linear_model():
    net, pixels, epsilons = linear(2), mid_tones(), [0, 2 / 255, 6 / 255]
    robust_mask, _ = robustness_curve(net, pixels, net(pixels).argmax(1), epsilons, method="fgsm")
    assert torch.equal(
        robust_mask, exact_distances(net, pixels, "linf") > torch.tensor(epsilons)[:, None]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": -0.1}, "zero or more"),
        ({"eps": 8}, "Try 8/255"),
        ({"eps": 128, "norm": "l2"}, "any image at all"),
        ({"eps": 0.001}, "too small to change an 8-bit image"),
        (
            {"eps": 0.005, "norm": "l2", "images": torch.full((1, *SHAPE), 0.5)},
            "too small for 8 bits",
        ),
        ({"eps": "a lot"}, "Cannot read"),
        ({"images": mid_tones() * 255}, r"must lie in \[0, 1\]"),
        ({"images": mid_tones() * torch.nan}, r"must lie in \[0, 1\]"),
        ({"images": torch.rand(1, 3, 9, 9)}, "fails on pixels"),
        ({"target": 2}, "Unknown class 2"),
        ({"labels": [0, 1]}, "100 images but 2 classes"),
        ({"method": "pdg"}, "Did you mean 'pgd'"),
        ({"method": "fgsm", "steps": 5}, "one step"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(cnl.InputError, match=message):
        cnl.attack(linear(2), **{"images": mid_tones()} | arguments)


def test_adversarial_training_learns_the_robust_feature():
    """Many pixels tell the class by a hair, and one by a mile but not always."""
    signs = 2 * (torch.arange(600) % 2) - 1
    images = 0.5 + (0.02 * signs.view(-1, 1, 1) + 0.01 * torch.randn(600, 8, 8))
    images[:, 0, 0] = 0.5 + 0.4 * signs * torch.where(torch.rand(600) < 0.9, 1, -1)
    data = cnl.load_data((images, signs))

    def robust_accuracy(**settings):
        model = cnl.fit(data, model="mlp", hidden=[], lr=0.02, **settings).model
        return cnl.attack(model, data.test.images, data.test.labels).robust_accuracy

    assert robust_accuracy() < 0.1
    assert robust_accuracy(adversarial="8/255") > 0.8
