import pytest
import torch

import convnetlab as cnl
from convnetlab.training import loop
from convnetlab.training.batches import BatchSource
from convnetlab.training.hard_examples import HardExampleSampler


@pytest.fixture
def batches(monkeypatch):
    """The rows of each batch that was trained on."""
    drawn, batch = [], BatchSource.batch

    def watched(*arguments):
        drawn.append(batch(*arguments))
        return drawn[-1]

    monkeypatch.setattr(BatchSource, "batch", watched)
    return drawn


@pytest.fixture(autouse=True)
def _every_step_runs_in_python(monkeypatch):
    monkeypatch.setattr(loop, "is_built_in", lambda net: False)


def judged(losses):
    sampler, count = HardExampleSampler(1000, torch.Generator().manual_seed(0)), len(losses)
    sampler.update(torch.arange(count), losses)
    return sampler


def test_the_chance_of_a_pick_rises_with_the_rank_as_the_closed_form_says():
    sampler, rows = judged(torch.linspace(-5, 5, 1000)), torch.arange(1000)
    picks = torch.cat([sampler.pick(rows, 500) for _ in range(200)])
    shares = picks.bincount(minlength=1000).view(10, 100).sum(1) / (200 * 100)
    ranks = torch.arange(0.05, 1, 0.1)  # picked where rank + 0.7 · uniform > 0.85, its median
    torch.testing.assert_close(shares, ((ranks - 0.15) / 0.7).clamp(0, 1), atol=0.03, rtol=0)


def test_unseen_examples_come_before_the_hardest_and_in_their_order():
    picks = judged(torch.full([900], 1e4)).pick(torch.arange(1000), 100)
    assert picks.tolist() == list(range(900, 1000))


@pytest.mark.parametrize("batch_size", [7, 30, 999])
def test_batches_keep_their_sizes_and_hold_no_image_twice(data, tiny, batches, batch_size):
    for supply in (1, 3):
        cnl.fit(data, **tiny, batch_size=batch_size, hard_examples=supply)
    sizes = [len(batch.rows.unique()) for batch in batches]
    assert sizes[:12] == sizes[12:]


def test_wrongly_labelled_images_are_trained_on_more_often(data, batches):
    labels = data.train.labels.clone()
    labels[:8] = (labels[:8] + 1) % 3
    train = cnl.ImageSet(data.train.images, labels, data.classes)
    spoiled = cnl.Splits(train, data.val, data.test, data.format)
    cnl.fit(spoiled, model="lenet", epochs=12, batch_size=10, hard_examples=2)
    visits = torch.cat([batch.rows for batch in batches]).bincount().float()
    assert visits[:8].mean() > 1.3 * visits[8:].mean()
    assert visits.min() > 0


def test_validation_images_are_no_candidates_before_they_join(data, tiny, batches):
    cnl.fit(data, **tiny | {"steps": 0, "epochs": 4}, batch_size=10, hard_examples=2, use_val=True)
    rows = torch.cat([batch.rows for batch in batches])
    assert rows[: 3 * len(data.train)].max() < len(data.train) <= rows.max()
