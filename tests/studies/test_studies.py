import csv
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from torch import nn

import convnetlab as cnl
from convnetlab.studies import running
from convnetlab.studies.plan import built_in_studies, read_plan


@pytest.fixture
def plan(tiny):
    return {"seeds": 2, "base": tiny, "variants": {"plain": {}, "dropout": {"dropout": 0.5}}}


@pytest.fixture
def ran(monkeypatch):
    """The jobs that were really run."""
    jobs, run_trial = [], running.run_trial
    monkeypatch.setattr(
        running, "run_trial", lambda job, *rest: jobs.append(job) or run_trial(job, *rest)
    )
    return jobs


def scores(study):
    return [(variant.accuracies, variant.interval, variant.history) for variant in study.variants]


def test_a_planted_effect_is_found_and_an_absent_one_is_not(data):
    variants = {"poor": {"lr": 1e-9}, "good": {}, "same": {"lr": 2e-9}}
    base = {"model": "mlp", "hidden": [16], "steps": 20}
    poor, good, same = cnl.study({"base": base, "variants": variants}, data).variants
    assert (poor.verdict, good.verdict, same.verdict) == ("baseline", "helps", "no clear effect")
    assert good.effect == pytest.approx(good.accuracy - poor.accuracy)


def test_a_variants_runs_are_those_that_fit_makes(hard_data, plan, tiny):
    alone = [
        cnl.fit(hard_data, **tiny, dropout=0.5, seed=seed).metrics["accuracy"] for seed in (0, 1)
    ]
    assert list(cnl.study(plan, hard_data).variants[1].accuracies) == alone


def test_an_interrupted_study_goes_on_and_more_seeds_add_to_it(hard_data, plan, ran, monkeypatch):
    counted = running.run_trial

    def interrupted(job, *rest):
        if len(ran) == 3:
            raise KeyboardInterrupt
        return counted(job, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(running, "run_trial", interrupted)
        with pytest.raises(KeyboardInterrupt):
            cnl.study(plan, hard_data, out="study")
    resumed = cnl.study(plan, hard_data, out="study", report=False)
    assert len(ran) == 4
    cnl.study(plan, hard_data, out="study", seeds=3, report=False)
    assert [job.seed for job in ran[4:]] == [2, 2]
    assert scores(resumed) == scores(cnl.study(plan, hard_data))


def test_kept_runs_are_not_used_for_other_data_settings_or_modules(data, hard_data, plan, ran):
    class Scaled(nn.Linear):
        def forward(self, x):
            return self.gain * super().forward(x.flatten(1))

    def module(gain):
        torch.manual_seed(0)
        net = Scaled(768, 3)
        net.gain = gain
        return net

    calls = [(data, {}), (hard_data, {}), (data, {"lr": 0.1})]
    for source, changes in [*calls, (data, {"model": module(2)}), (data, {"model": module(3)})]:
        cnl.study(plan, source, out="study", seeds=1, report=False, **changes)
    assert len(ran) == 2 * 5


@pytest.mark.parametrize(
    "executor",
    [
        lambda: ThreadPoolExecutor(2),
        lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")),
    ],
)
def test_any_executor_gives_the_same_results(hard_data, plan, executor):
    with executor() as pool:
        assert scores(cnl.study(plan, hard_data, executor=pool)) == scores(
            cnl.study(plan, hard_data)
        )


def test_variants_that_diverge_or_cannot_fit_are_reported_and_the_rest_finish(data, plan, capsys):
    plan["variants"] |= {
        "wild": {"optimiser": "sgd", "lr": 1e30},
        "huge": {"size": 400, "equal_mlp": True},
    }
    study = cnl.study(plan, data, out="study")
    assert [variant.verdict for variant in study.variants[2:]] == ["diverged", "refused"]
    assert [variant.accuracy is None for variant in study.variants] == [False, False, True, True]
    assert "Expect about" in capsys.readouterr().err
    assert (
        cnl.study(plan | {"baseline": "wild"}, data, out="study").variants[0].verdict
        == "no baseline"
    )


def test_a_variant_that_enlarges_the_data_says_what_was_equal(data, plan):
    plan["variants"]["fivefold"] = {"fivefold": True}
    plain, _, by_steps = cnl.study(plan, data, seeds=1).variants
    assert ("equal steps" in by_steps.note, by_steps.steps) == (True, plain.steps)
    by_epochs = cnl.study(plan, data, seeds=1, epochs=2).variants[2]
    assert ("equal epochs" in by_epochs.note, by_epochs.epochs) == (True, 2)


def test_the_csv_holds_the_same_table_and_names_stay_text(data, plan, tmp_path):
    plan["variants"]["=1+1"] = {"l2": 0.1}
    study = cnl.study(plan, data, out="study")
    rows = list(csv.DictReader((tmp_path / "study/study.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == ["plain", "dropout", "'=1+1"]
    assert [float(row["interval_low"]) for row in rows] == [v.interval[0] for v in study.variants]


def test_an_ensemble_study_gives_each_member_its_own_seed(hard_data, plan, ran):
    study = cnl.study(plan | {"ensemble": True}, hard_data, out="study")
    assert len({job.seed for job in ran}) == 4
    *members, ensemble = study.variants
    alone, together = (row["accuracy"] for row in study.summary.by_members)
    assert alone == pytest.approx(torch.tensor([m.accuracy for m in members]).mean().item())
    assert together == pytest.approx(ensemble.accuracy)


def test_a_grid():
    plan = read_plan({"recipe": "mlp", "grid": {"lr": [0.1, 0.2], "dropout": [0, 0.5]}}, {}, None)
    assert list(plan.variants)[:2] == ["lr=0.1, dropout=0", "lr=0.1, dropout=0.5"]
    assert plan.variants["lr=0.2, dropout=0.5"] == cnl.Recipe(model="mlp", lr=0.2, dropout=0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variants": {"a": {}, "b": {"dropuot": 1}}}, "variant 'b'.*'dropout'"),
        ({"variants": {"a": {}}}, "from 2 to"),
        ({"baseline": "plian"}, "Did you mean 'plain'"),
        ({"varients": {}}, "Did you mean 'variants'"),
        ({"seeds": 0}, "seeds = 0"),
    ],
)
def test_a_bad_plan_is_refused_before_the_data_is_read(plan, change, message):
    with pytest.raises(cnl.InputError, match=message):
        cnl.study(plan | change, "no such data")


@pytest.mark.parametrize("model", [None, "fastnet", "fivelayer", "timm/resnet18"])
def test_the_baseline_of_the_regularisers_has_none(model):
    plan = read_plan("regularisers", {"model": model} if model else {}, None)
    recipe = plan.variants[plan.baseline]
    assert (recipe.training.regularisers, recipe["weight_decay"]) == ((), 0)


@pytest.mark.parametrize("name", built_in_studies())
def test_every_built_in_study_runs_on_tiny_images(hard_data, stored_run, name):
    changes = {"model": stored_run} if name == "transfer" else {"steps": 2, "batch_size": 8}
    study = cnl.study(name, hard_data, seeds=1, **changes)
    assert all(variant.accuracy is not None for variant in study.variants)


def test_a_change_that_every_variant_overrides_is_refused():
    with pytest.raises(cnl.InputError, match="its own 'lr'"):
        read_plan("optimisers", {"lr": 0.5}, None)
