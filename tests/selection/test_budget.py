from types import SimpleNamespace

import pytest
import torch

import convnetlab as cnl
from convnetlab.training import loop
from convnetlab.training.probes import features
from convnetlab.utils import deadline
from convnetlab.workflows import fit


@pytest.fixture
def steps_take(monkeypatch):
    """A clock that moves only when a step is made."""
    now, update_rate = [0.0], loop.WeightAverage.update_rate

    def set_pace(seconds):
        def tick(average, step):
            now[0] += seconds(step)
            return update_rate(average, step)

        monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: now[0]))
        monkeypatch.setattr(loop.WeightAverage, "update_rate", tick)
        return now

    return set_pace


def test_a_budget_shortens_training_and_the_recipe_says_how(data, tiny, steps_take):
    now = steps_take(lambda step: 1)
    run = cnl.fit(data, **tiny | {"steps": 500}, budget=60)
    assert 30 < run.recipe["steps"] < now[0] < 60
    again = cnl.fit(data, run.recipe)
    assert torch.equal(run.model(data.test.images), again.model(data.test.images))


def test_a_machine_that_slows_down_still_ends_in_time(data, tiny, steps_take):
    now = steps_take(lambda step: 0.1 if step < 60 else 3)
    run = cnl.fit(data, **tiny | {"steps": 100}, budget=60)
    assert now[0] < 66
    assert any("cut training short" in note for note in run.record.notes)


@pytest.mark.parametrize("budget", [1, 7])
def test_a_budget_that_cannot_be_met_is_refused_at_once(data, steps_take, budget, tmp_path):
    now = steps_take(lambda step: 1)
    with pytest.raises(cnl.InputError, match="budget cannot be met"):
        cnl.fit(data, budget=budget, out="run")
    assert now[0] <= 6
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("small_backbones")
def test_a_model_is_not_lost_because_testing_it_runs_late(stripes, steps_take, monkeypatch):
    now, compute = steps_take(lambda step: 0), features._Extractor.forward
    (train, labels), (test, truth) = stripes(5, side=48), stripes(70, side=48, seed=1)
    arrays = {"x_train": train, "y_train": labels, "x_test": test, "y_test": truth}
    select = fit.select_model

    def slowly(extractor, pixels):
        now[0] += 20
        return compute(extractor, pixels)

    def select_and_slow_down(*arguments):
        winner = select(*arguments)
        monkeypatch.setattr(features._Extractor, "forward", slowly)
        return winner

    monkeypatch.setattr(fit, "select_model", select_and_slow_down)
    assert cnl.fit(arrays, effort="quick", budget=100).metrics["count"] == 210
    assert now[0] > 100
