import csv
import multiprocessing
import re
import shlex
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import convnetlab as cnl
from convnetlab.studies import runner
from convnetlab.studies.plan import built_in_studies, read_plan
from convnetlab.studies.tuning import scale_to_data, shrink_once


@pytest.fixture
def plan(tiny):
    return {"seeds": 2, "base": tiny, "variants": {"plain": {}, "dropout": {"dropout": 0.5}}}


@pytest.fixture
def ran(monkeypatch):
    """The jobs that were really run."""
    jobs, run_trial = [], runner.run_trial
    monkeypatch.setattr(
        runner, "run_trial", lambda job, *rest: jobs.append(job) or run_trial(job, *rest)
    )
    return jobs


def scores(study):
    return [(variant.accuracies, variant.interval, variant.history) for variant in study.variants]


def test_a_planted_effect_is_found_and_an_absent_one_is_not(data):
    variants = {"poor": {"lr": 1e-9}, "good": {}, "same": {"lr": 2e-9}}
    base = {"model": "mlp", "hidden": [16], "steps": 20}
    poor, good, same = cnl.study({"base": base, "variants": variants}, data, seeds=5).variants
    assert (poor.verdict, good.verdict, same.verdict) == ("baseline", "helps", "no clear effect")
    assert "times the test images" in same.note
    assert good.effect == pytest.approx(good.accuracy - poor.accuracy)


def test_a_variants_runs_are_those_that_fit_makes(hard_data, plan, tiny):
    alone = [
        cnl.fit(hard_data, **tiny, dropout=0.5, seed=seed).metrics["accuracy"] for seed in (0, 1)
    ]
    assert list(cnl.study(plan, hard_data).variants[1].accuracies) == alone


def test_an_interrupted_study_goes_on_and_more_seeds_add_to_it(hard_data, plan, ran, monkeypatch):
    counted = runner.run_trial

    def interrupted(job, *rest):
        if len(ran) == 3:
            raise KeyboardInterrupt
        return counted(job, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "run_trial", interrupted)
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
    plan = read_plan({"recipe": "mlp", "grid": {"lr": [0.1, 0.2], "dropout": [0, 0.5]}}, {})
    assert list(plan.variants)[:2] == ["lr=0.1, dropout=0", "lr=0.1, dropout=0.5"]
    assert plan.variants["lr=0.2, dropout=0.5"].recipe == cnl.Recipe(
        model="mlp", lr=0.2, dropout=0.5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variants": {"a": {}, "b": {"dropuot": 1}}}, "variant 'b'.*'dropout'"),
        ({"variants": {"a": {}}}, "from 2 to"),
        ({"baseline": "plian"}, "Did you mean 'plain'"),
        ({"varients": {}}, "Did you mean 'variants'"),
        ({"seeds": 0}, "seeds = 0"),
        ({"within": -1}, "within = -1"),
        ({"variants": {"a": {}, "b": {"dropout": [0.1, 7]}}}, "variant 'b'.*dropout = 7"),
        ({"variants": {"a": {}, "b": {"l1": [1, 2], "l2": [1, 2]}}}, "Only one setting"),
    ],
)
def test_a_bad_plan_is_refused_before_the_data_is_read(plan, change, message):
    with pytest.raises(cnl.InputError, match=message):
        cnl.study(plan | change, "no such data")


@pytest.mark.parametrize("model", [None, "fastnet", "fivelayer", "timm/resnet18"])
def test_the_baseline_of_the_regularisers_has_none(model):
    plan = read_plan("regularisers", {"model": model} if model else {})
    recipe = plan.variants[plan.baseline].recipe
    assert (recipe.training.regularisers, recipe["weight_decay"]) == ((), 0)


@pytest.mark.parametrize("name", built_in_studies())
def test_every_built_in_study_runs_on_tiny_images(hard_data, stored_run, name):
    changes = (
        {"model": stored_run} if name == "transfer" else {"steps": 2, "batch_size": 8, "size": 8}
    )
    study = cnl.study(name, hard_data, seeds=1, **changes)
    assert all(variant.accuracy is not None for variant in study.variants)


def test_a_change_that_every_variant_overrides_is_refused():
    with pytest.raises(cnl.InputError, match="its own 'lr'"):
        read_plan("ensemble", {"lr": 0.5})


MLP = {"model": "mlp", "hidden": [16], "steps": 20, "lr": 0.002}


def test_seeds_go_to_the_variants_that_are_open(stripes, ran):
    data = cnl.load_data(stripes(300, side=8, noise=120))
    variants = {"plain": {}, "idle": {"lr": 1e-9}, "near": {"dropout": 0.1}}
    study = cnl.study({"base": MLP, "variants": variants}, data, max_seeds=19, within=0.1)
    plain, idle, near = study.variants
    assert (idle.verdict, near.verdict) == ("hurts", "no clear effect")
    assert len(plain.accuracies) == len(near.accuracies) == 19 > (few := len(idle.accuracies))
    assert len(ran) == 2 * 19 + few
    assert idle.effect == pytest.approx(idle.accuracy - np.mean(plain.accuracies[:few]))
    assert "fits even its training images worse" in idle.note
    lenient = cnl.study({"base": MLP, "variants": variants}, data, within=10).variants[2]
    assert (lenient.verdict, len(lenient.accuracies)) == ("no difference within ±10", 4)


def test_another_seed_repeats_a_study_with_other_seeds(hard_data, plan, ran):
    cnl.study(plan, hard_data)
    cnl.study(plan, hard_data, seed=1)
    assert len({job.seed for job in ran}) == 4


def test_validation_picks_a_strength_on_seeds_of_its_own_and_without_the_test_set(data, ran):
    plan = {"base": MLP, "variants": {"plain": {}, "L1": {"l1": [10, 1e-5, 1]}}}
    study = cnl.study(plan, data, seeds=2, out="study")
    picked = study.variants[1]
    assert picked.settings["l1"] == picked.sweep.chosen == 1e-5
    assert picked.sweep.accuracies[1] == max(picked.sweep.accuracies) > 0.9
    assert not {j.seed for j in ran if j.is_tuning} & {j.seed for j in ran if not j.is_tuning}
    assert "Accuracy against strength" in Path("study/report.html").read_text("utf-8")
    spoiled = replace(data, test=data.test.like(data.test.images, (data.test.labels + 1) % 3))
    other = cnl.study(plan, spoiled, seeds=2)
    assert (other.variants[1].sweep, other.summary.favoured) == (
        picked.sweep,
        study.summary.favoured,
    )


def test_a_poor_rate_is_tuned_unless_it_was_asked_for(data):
    variants = {"plain": {}, "dropout": {"dropout": 0.1}, "own": {"lr": 1e-5}}
    plan = {"tune": True, "base": MLP | {"lr": 1e-4}, "variants": variants}

    def rates(**changes):
        return [v.settings["lr"] for v in cnl.study(plan, data, seeds=1, **changes).variants]

    assert rates() == pytest.approx([16e-4, 16e-4, 1e-5])
    assert rates(lr=2e-4) == [2e-4, 2e-4, 1e-5]


def test_a_run_is_lengthened_until_the_baseline_fits_its_images(data):
    noise = np.random.default_rng(0).random((400, 2, 2)), np.arange(400) % 2
    plan = {"base": {"model": "mlp", "hidden": [4]}, "variants": {"a": {}, "b": {"steps": 3}}}
    easy, hard = (cnl.study(plan, source, seeds=1) for source in (data, noise))
    assert [[v.steps for v in study.variants] for study in (easy, hard)] == [[200, 3], [800, 3]]
    assert "hardly overfits" in easy.summary.notes[0]
    assert re.search("hardly learns|overfits", hard.summary.notes[0])


def test_few_or_large_images_change_the_subset_and_the_size(stripes):
    plan = scale_to_data(read_plan("regularisers", {}), cnl.load_data(stripes(40, side=48)))
    nothing, everything = (plan.variants[name].recipe for name in ("nothing", "all images"))
    assert (nothing["train_fraction"], everything["train_fraction"]) == (0.5, 1)
    assert (nothing["size"], nothing["steps"], everything["steps"]) == (32, 200, 200)


def test_the_favoured_recipe_is_ready_for_fit_and_is_kept_if_changed(cli, photos):
    Path("plan.toml").write_text(
        '[base]\nmodel = "mlp"\nsteps = 10\ntrain_fraction = 0.5\n'
        '[variants]\nidle = {lr = 1e-9}\n"good\\n" = {lr = 0.003}\n'
        "all = {lr = 0.003, train_fraction = 1}"
    )
    said = cli("study", "plan.toml", photos, "--seeds", 2, "--out", "study").out
    [command] = re.findall("To use it: convnetlab (.*)", said)
    run = cnl.open_run(cli(*shlex.split(command), "--json").json["path"])
    assert (run.recipe["lr"], run.recipe["train_fraction"]) == (0.003, 1)
    assert run.recipe["steps"] == pytest.approx(20, abs=1)
    Path("study/recipe.toml").write_text("mine")
    cli("study", "plan.toml", photos, "--seeds", 2, "--out", "study")
    assert Path("study/recipe-edited.toml").read_text() == "mine"


def test_a_length_for_the_nets_leaves_the_probes_frozen():
    plan = read_plan("transfer", {"epochs": 3})
    lengths = {name: one.recipe.get("epochs") for name, one in plan.variants.items()}
    assert {name for name in lengths if lengths[name]} == {"from scratch", "fine-tuning"}
    assert lengths["fine-tuning"] == 3


def test_a_length_from_a_recipe_stands_and_numpy_may_list_strengths(data):
    Path("short.toml").write_text('model = "mlp"\nsteps = 5')
    variants = {"plain": {}, "shifts": {"translate": list(np.arange(1, 3))}}
    plan = {"recipe": "short.toml", "tune": True, "variants": variants}
    assert [v.steps for v in cnl.study(plan, data, seeds=1, out="study").variants] == [5, 5]


def test_the_members_of_a_favoured_ensemble_differ_as_in_the_study(data, tiny):
    first, second = cnl.fit(data, {"members": [tiny, tiny]}).model.net
    assert not torch.equal(first(data.test.images), second(data.test.images))


def test_no_seeds_are_spent_on_a_test_set_of_one_group(data, plan):
    test = data.test.take(slice(None)).with_ids(group_ids=torch.zeros_like(data.test.labels))
    _, variant = cnl.study(plan, replace(data, test=test), max_seeds=9).variants
    assert (variant.verdict, len(variant.accuracies)) == ("no clear effect", 4)


def test_large_images_are_shrunk_once_and_keep_their_groups(stripes, tiny):
    data = cnl.load_data(stripes(20, side=48, noise=10))
    data = replace(data, val=data.val.take(slice(0)))
    plan = {"largest_size": 16, "base": tiny | {"steps": 60}, "grid": {"dropout": [0, 0.1]}}
    small = shrink_once(data, scale_to_data(read_plan(plan, {}), data))
    assert small.test.images.shape[2:] == small.format.size == (16, 16)
    assert torch.equal(small.test.group_ids, data.test.group_ids)
    assert cnl.study(plan, data, seeds=1).variants[0].accuracy == 1
