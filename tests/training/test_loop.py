import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convnetlab as cnl
from convnetlab.training.averaging import WeightAverage

STRENGTHS = {
    "l1": 0.01, "l2": 0.01, "dropout": 0.5, "conv_dropout": 0.2, "input_noise": 0.1,
    "weight_noise": 0.01, "flip": True, "flip_vertical": True, "translate": 2, "fivefold": True,
    "crop": 12, "resized_crop": 0.5, "rotate": 20, "contrast": 0.2, "tint": 0.1, "cutout": 0.5,
    "adversarial": 0.03, "mixup": 0.5, "cutmix": 1.0, "label_smoothing": 0.1,
    "weight_averaging": 0.5,
}  # fmt: skip


def weights(run):
    return torch.cat([value.flatten() for value in run.model.state_dict().values()])


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))


@pytest.mark.usefixtures("fp32")
def test_the_loop_equals_plain_pytorch(data):
    module = linear()
    settings = {"optimiser": "sgd", "lr": 0.01, "batch_size": 999, "warmup": 0, "decay": "none"}
    run = cnl.fit(data, model=module, epochs=5, l2=0.1, **settings)
    optimiser = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9, nesterov=True)
    for _ in range(5):
        optimiser.zero_grad()
        loss = F.cross_entropy(module(data.train.images / 255), data.train.labels)
        (loss + 0.05 * module[1].weight.square().sum()).backward()
        optimiser.step()
    torch.testing.assert_close(list(run.model.parameters()), list(module.parameters()))


@pytest.mark.parametrize("optimiser", ["sgd", "adamw", "muon", "lm"])
def test_every_optimiser_learns(data, optimiser):
    run = cnl.fit(data, model="lenet", optimiser=optimiser, epochs=12, batch_size=16)
    assert run.metrics["accuracy"] >= 0.9


def test_one_seed_gives_one_result_and_global_state_is_left_alone(data, tiny):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    first = cnl.fit(data, **tiny, **STRENGTHS, seed=1)
    assert states() == before
    torch.manual_seed(99)
    assert torch.equal(weights(first), weights(cnl.fit(data, **tiny, **STRENGTHS, seed=1)))
    assert not torch.equal(weights(first), weights(cnl.fit(data, **tiny, **STRENGTHS, seed=2)))


@pytest.mark.parametrize(("name", "strength"), STRENGTHS.items())
def test_a_regulariser_acts_in_training_only_and_at_zero_not_at_all(data, tiny, name, strength):
    plain, zero, active = (
        cnl.fit(data, **tiny, **extra)
        for extra in ({}, {name: type(strength)(0)}, {name: strength})
    )
    assert torch.equal(weights(zero), weights(plain))
    assert not torch.equal(weights(active), weights(plain))
    assert torch.equal(active.model(data.test.images), active.model(data.test.images))


def test_a_regularisers_draws_leave_the_start_and_the_order_alone(data, tiny):
    faint = {"input_noise": 1e-30, "weight_noise": 1e-30, "tint": 1e-30}
    plain, drawn = (weights(cnl.fit(data, **tiny, batch_size=8, **extra)) for extra in ({}, faint))
    torch.testing.assert_close(plain, drawn, atol=1e-6, rtol=0)


def test_test_labels_decide_nothing(data, tiny):
    wrong = cnl.ImageSet(data.test.images, (data.test.labels + 1) % 3, data.classes)
    other = cnl.Splits(data.train, data.val, wrong, data.format)
    first, second = (cnl.fit(splits, **tiny, patience=1) for splits in (data, other))
    assert torch.equal(weights(first), weights(second))


@pytest.mark.parametrize(("per_class", "batch_size"), [(1, 256), (3, 8), (3, 2)])
def test_tiny_sets_and_awkward_last_batches_train(data, per_class, batch_size):
    run = cnl.fit(data, per_class=per_class, batch_size=batch_size, epochs=2, flip=False)
    assert run.history[-1]["epoch"] == 2


@pytest.mark.parametrize("recipe", ["cifar10-90", "cifar10-94"])
def test_the_cifar_recipes_learn_other_data_too(stripes, recipe):
    smaller = {"widths": [8, 16, 16], "steps": 30, "batch_size": 16}
    assert cnl.fit(stripes(40, side=32), recipe, **smaller).metrics["accuracy"] >= 0.9


def test_learning_curves_are_drawn_without_tta(hard_data, tiny):
    plain, averaged = (cnl.fit(hard_data, **tiny, flip=True, tta=tta) for tta in (False, True))
    assert averaged.history == plain.history


def test_training_works_where_pytorch_is_held_to_deterministic_algorithms(data, tiny, request):
    wanted = weights(cnl.fit(data, **tiny, device="cpu"))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert torch.equal(weights(cnl.fit(data, **tiny, device="cpu")), wanted)


def test_steps_end_a_run_in_mid_epoch(data, tiny):
    assert cnl.fit(data, **tiny | {"steps": 7, "batch_size": 16}).history[-1]["step"] == 7


def test_early_stopping_keeps_the_best_weights(hard_data):
    run = cnl.fit(hard_data, model="mlp", epochs=100, patience=3)
    losses = [row["val_loss"] for row in run.history]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 100
    logits = run.model(hard_data.val.images) * run.model.temperature
    assert F.cross_entropy(logits, hard_data.val.labels).item() == pytest.approx(
        min(losses), abs=0.01
    )


def test_divergence_stops_the_run_and_saves_nothing(data, tmp_path):
    with pytest.raises(cnl.DivergedError, match="Lower the learning rate"):
        cnl.fit(data, model="mlp", optimiser="sgd", lr=1e9, out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("steps", [50, 5000])
def test_the_weight_average_lags_by_a_share_of_the_run(steps):
    net = nn.Linear(1, 1).requires_grad_(False)
    average = WeightAverage(net, share=0.1)
    for step in range(steps):
        net.weight.fill_(step / (steps - 1))
        average.update(average.update_rate(step))
    assert average.weights()["weight"].item() == pytest.approx(1 / 1.1, abs=1e-3)


def test_a_users_module_is_left_as_it_was_and_may_use_view(data):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.dense = nn.Conv2d(3, 4, 3), nn.Linear(4 * 14 * 14, 3)

        def forward(self, x):
            return self.dense(
                F.dropout(self.convolution(x).relu().view(len(x), -1), 0.1, self.training)
            )

    module = Net()
    before = copy.deepcopy(module.state_dict())
    run = cnl.fit(data, model=module, batch_size=16, out="run")
    assert run.metrics["accuracy"] >= 0.9
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(cnl.load("run", model=Net)(data.test.images), run.model(data.test.images))
    with pytest.raises(cnl.InputError, match="module of your own"):
        cnl.load("run")


def test_a_users_module_may_set_cudnns_flags_and_they_are_restored(data):
    class Net(nn.Sequential):
        def forward(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(x)

    before = torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic
    cnl.explain(cnl.fit(data, model=Net(linear()), steps=2).model, data.test.images)
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic) == before


def test_a_module_with_the_wrong_output_is_refused(data):
    with pytest.raises(cnl.InputError, match=r"shape \(2, 3\), not \(2, 5\)"):
        cnl.fit(data, model=nn.Sequential(linear(), nn.Linear(3, 5)))


def test_the_statistics_of_a_frozen_layer_stay_frozen(data):
    module = nn.Sequential(nn.BatchNorm2d(3).requires_grad_(False), nn.BatchNorm2d(3), linear())
    frozen, live, _ = cnl.fit(data, model=module, steps=3).model.net[1].module
    assert (frozen.running_mean.any(), live.running_mean.any()) == (False, True)
