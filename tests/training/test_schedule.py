import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from convnetlab.training.optimisers.schedule import Schedule


@pytest.mark.parametrize(
    ("decay", "reference"),
    [
        ("linear", lambda optimiser: lr_scheduler.LinearLR(optimiser, 1, 0, 40)),
        ("cosine", lambda optimiser: lr_scheduler.CosineAnnealingLR(optimiser, 40)),
        ("step", lambda optimiser: lr_scheduler.MultiStepLR(optimiser, [20, 30])),
    ],
)
def test_warm_up_then_pytorchs_decay(decay, reference):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, wanted = reference(optimiser), [step / 11 for step in range(1, 11)]
    for _ in range(40):
        wanted += scheduler.get_last_lr()
        optimiser.step()
        scheduler.step()
    schedule = Schedule(steps=50, warmup=0.2, decay=decay)
    assert [schedule.rate(step, 50) for step in range(50)] == pytest.approx(wanted)


def test_the_rate_is_held_and_then_falls_over_what_is_left():
    schedule = Schedule(steps=8, warmup=0, hold=0.5)
    assert [schedule.rate(step, 8) for step in range(8)] == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@given(st.integers(2, 3000), st.integers(2, 500))
def test_no_batch_is_of_one_image_or_much_too_large(examples, batch_size):
    count = Schedule(epochs=1, batch_size=batch_size).batches(examples)
    sizes = [len(rows) for rows in torch.arange(examples).tensor_split(count)]
    assert 2 <= min(sizes) <= max(sizes) <= 1.5 * batch_size


def test_scales_share_the_run_and_it_ends_on_the_last():
    schedule = Schedule(steps=6, scales=[0.5, 0.75, 1])
    assert [schedule.size((32, 32), step, 6)[0] for step in range(6)] == [16, 16, 24, 24, 32, 32]
    assert schedule.size((32, 32), 0, 1) == (32, 32)
