import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from convnetlab.tasks.single_label import SingleLabel
from convnetlab.training.optimisers import SGD, AdamW, LevenbergMarquardt, Muon
from convnetlab.training.optimisers.levenberg import gauss_newton_diagonal
from convnetlab.training.optimisers.muon import orthogonalise
from convnetlab.utils.device import Hardware

CPU = Hardware(torch.device("cpu"), bf16=False)

TASK = SingleLabel(("a", "b", "c"))


@pytest.fixture
def net():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(3, 3))


def test_orthogonalising_applies_the_quintic_to_the_singular_values():
    matrix = torch.randn(9, 5).double()
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(matrix), left * values @ right, atol=1e-6, rtol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_follows_pytorchs_muon_and_sgd(net, layout):
    flat = [nn.Parameter(p.detach().clone().flatten(min(1, p.ndim - 1))) for p in net.parameters()]
    theirs = [
        torch.optim.Muon(flat[:1], lr=0.1, momentum=0.6, weight_decay=0, ns_steps=3),
        torch.optim.SGD(flat[1:], lr=0.02, momentum=0.85, nesterov=True),
    ]
    ours = Muon(lr=0.1, momentum=0.6).build(net.to(memory_format=layout), CPU)
    for _ in range(3):
        for parameter, twin in zip(net.parameters(), flat, strict=True):
            parameter.grad = torch.randn_like(parameter)
            twin.grad = parameter.grad.reshape(twin.shape).clone()
        for optimiser in (ours, *theirs):
            optimiser.step()
    for parameter, twin in zip(net.parameters(), flat, strict=True):  # PyTorch's works in bf16
        torch.testing.assert_close(parameter.reshape(twin.shape), twin, atol=0.01, rtol=0)


def test_muon_can_hold_the_norm_of_hidden_weights(net):
    net[0].weight.grad = torch.zeros_like(net[0].weight)
    Muon(fixed_norm=True).build(net, CPU).step()
    assert net[0].weight.square().sum().item() == pytest.approx(3)


@pytest.mark.parametrize(
    "optimiser", [SGD(lr=0.1, momentum=0), AdamW(lr=0.1), Muon(lr=0.1, head_lr=0.1)]
)
def test_weight_decay_spares_biases(net, optimiser):
    before = copy.deepcopy(net.state_dict())
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimiser.model_copy(update={"weight_decay": 0.5}).build(net, CPU).step()
    for name, value in net.state_dict().items():
        torch.testing.assert_close(value, before[name] * (0.95 if "weight" in name else 1))


def test_the_curvature_estimate_matches_the_exact_gauss_newton_diagonal(net):
    images, weights = 2 * torch.randn(4, 2, 2, 2), dict(net.named_parameters())
    jacobians = torch.func.jacrev(lambda values: functional_call(net, values, images))(weights)
    chances = net(images).softmax(1)
    hessians = torch.diag_embed(chances) - chances[:, :, None] * chances[:, None]
    estimates = gauss_newton_diagonal(
        TASK,
        net,
        list(weights.values()),
        images.repeat(6000, 1, 1, 1),
        torch.Generator().manual_seed(0),
    )
    for jacobian, estimate in zip(jacobians.values(), estimates, strict=True):
        exact = (
            torch.einsum("nap,nab,nbp->p", jacobian.flatten(2), hessians, jacobian.flatten(2)) / 4
        )
        torch.testing.assert_close(estimate.flatten(), exact, rtol=0.1, atol=0)


def test_a_levenberg_marquardt_step(net):
    images, before = torch.randn(16, 2, 2, 2), copy.deepcopy(list(net.parameters()))
    curvatures = gauss_newton_diagonal(TASK, net, list(net.parameters()), images, torch.Generator())
    optimiser = LevenbergMarquardt(lr=0.01).build(net, CPU)
    optimiser.estimate_curvature(TASK, net, images, torch.Generator())
    F.cross_entropy(net(images), torch.arange(16) % 3).backward()
    optimiser.step()
    for new, old, curvature in zip(net.parameters(), before, curvatures, strict=True):
        torch.testing.assert_close(new, old - 0.01 / (0.02 + curvature) * new.grad)


def test_the_sgd_of_a_gpu_takes_a_late_gradient_and_a_rate_in_a_tensor(net):
    twin, gpu = copy.deepcopy(net), Hardware(torch.device("cuda"), bf16=False)
    ours, theirs = (
        SGD().build(net, gpu),
        torch.optim.SGD(twin.parameters(), 0.1, 0.9, nesterov=True),
    )
    for group in ours.param_groups:
        group["lr"] = torch.tensor(0.1)
    for count in (1, 4, 4):
        for own, other in list(zip(net.parameters(), twin.parameters(), strict=True))[:count]:
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        ours.step()
        theirs.step()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
