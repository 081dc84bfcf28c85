"""Whatever stops a command, the same command goes on to the same result."""

import errno
import json
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

import convnetlab as cnl
from convnetlab.runs.folder import claim
from convnetlab.training import checkpoint

STATEFUL = [
    {"optimiser": "adamw", "dropout": 0.3, "flip": True, "mixup": 0.4, "weight_averaging": 0.2},
    {"optimiser": "lm", "input_noise": 0.1, "noisy_copies": 2, "weight_noise": 0.001},
    {"optimiser": "sgd", "lr": 0.3, "patience": 1, "steps": 60},
    {"model": "fastnet", "widths": [8], "kernels": [2, 3], "hidden": None, "use_val": True},
    {"hard_examples": 2, "batch_size": 30, "flip": True},
]

# The process dies, with no chance to tidy up, just before its n-th rename of a file.
DYING = """
import itertools, os, signal, sys
from convnetlab.cli import main
from convnetlab.training import checkpoint

checkpoint.SECONDS_BETWEEN = checkpoint.TIMES_THE_COST = 0
renames, fatal, replace = itertools.count(1), int(sys.argv.pop(1)), os.replace
def dying(*paths):
    if next(renames) == fatal:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    replace(*paths)
os.replace = dying
main()
"""


def killed(rename, *arguments):
    command = [sys.executable, "-c", DYING, str(rename), *map(str, arguments)]
    return subprocess.run(command, capture_output=True).returncode not in {0, 1, 2}


@pytest.fixture
def failing(monkeypatch):
    """Checkpoints at every step, and an error at the n-th call of a function of `os`."""
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoint, "TIMES_THE_COST", 0)

    def arm(name, fatal, error):
        calls, real = count(1), getattr(os, name)

        def fail(*arguments):
            if next(calls) == fatal:
                monkeypatch.setattr(os, name, real)
                raise error
            return real(*arguments)

        monkeypatch.setattr(os, name, fail)

    return arm


@pytest.mark.parametrize("changes", STATEFUL)
def test_training_goes_on_to_the_same_weights(hard_data, tiny, failing, capsys, changes):
    recipe = cnl.Recipe(**{k: v for k, v in (tiny | changes).items() if v is not None})
    wanted = cnl.fit(hard_data, recipe)
    for fatal, error in [
        (4, KeyboardInterrupt()),
        (5, OSError(errno.ENOSPC, "full")),
        (3, OSError()),
    ]:
        failing("fsync", fatal, error)
        with pytest.raises(type(error)):
            cnl.fit(hard_data, recipe, out="run")
        with pytest.raises(cnl.InputError, match="not finished"):
            cnl.load("run")
    run = cnl.fit(hard_data, recipe, out="run", report=False)
    assert "checkpoint at step 6" in capsys.readouterr().err
    torch.testing.assert_close(run.model.state_dict(), wanted.model.state_dict(), rtol=0, atol=0)
    assert run.history == wanted.history
    assert not list(Path("run").glob(".*"))


def test_a_checkpoint_of_other_data_is_not_used(hard_data, stripes, tiny, failing):
    failing("fsync", 5, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        cnl.fit(stripes(100, side=8, seed=1), **tiny, out="run")
    found, wanted = (cnl.fit(hard_data, **tiny, out=out, report=False) for out in ("run", None))
    assert found.history == wanted.history


def test_a_run_being_replaced_is_always_the_old_one_or_the_new_one(
    stored_run, data, tiny, failing, tmp_path
):
    new, pixels, outcomes = cnl.fit(data, **tiny), data.test.images, []
    logits = {run.recipe["steps"]: run.model(pixels) for run in (new, cnl.open_run(stored_run))}
    for fatal in range(1, 11):
        folder = shutil.copytree(stored_run, tmp_path / str(fatal))
        failing("replace", fatal, KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            new.save(folder, overwrite=True)
        left = cnl.open_run(folder)
        assert torch.equal(left.model(pixels), logits[left.recipe["steps"]])
        assert (left.inspection is None) == (left.recipe["steps"] == 12)
        outcomes.append(left.recipe["steps"])
    assert set(outcomes) == logits.keys()


def test_two_commands_cannot_write_one_run(cli, photos):
    with claim(Path("runs/photos")):
        outcome = cli("fit", photos, "--out", "runs/photos")
        assert (outcome.status, "Another command" in outcome.err) == (2, True)
        beside = cli("fit", photos, "--model", "mlp", "--epochs", 1, "--no-report", "--json").json
    assert Path(beside["path"]) == Path("runs/photos-2")


def test_a_killed_fit_ends_as_one_left_alone(cli, photos):
    command = "fit", photos, "--model", "lenet", "--set", "steps=9", "--set", "dropout=0.2"
    cli(*command, "--out", "alone")
    assert all(killed(rename, *command) for rename in (4, 6, 7))  # the last, while it is saving
    assert "checkpoint at step 9" in cli(*command).err
    assert [path.name for path in Path("runs").iterdir()] == ["photos"]
    for name in ("model.safetensors", "evidence.safetensors", "recipe.toml"):
        assert Path("runs/photos", name).read_bytes() == Path("alone", name).read_bytes()


def test_a_killed_study_ends_as_one_left_alone(cli, photos):
    Path("rates.toml").write_text('[base]\nmodel = "mlp"\nsteps = 4\n[grid]\nlr = [0.001, 0.01]')
    command = "study", "rates.toml", photos, "--seeds", 2, "--no-report", "--out"
    cli(*command, "alone")
    assert all(killed(rename, *command, "killed") for rename in (3, 7))
    assert "1 of them already done" in cli(*command, "killed").err
    alone, resumed = (json.loads(Path(f, "study.json").read_text()) for f in ("alone", "killed"))
    for key in ("accuracies", "interval", "history"):
        assert [v[key] for v in resumed["variants"]] == [v[key] for v in alone["variants"]]


@pytest.mark.usefixtures("small_backbones")
def test_the_choice_of_a_model_goes_on_too(stripes, failing, monkeypatch, capsys):
    monkeypatch.setattr(
        "convnetlab.training.optimisers.schedule.Schedule.total_steps", lambda *_: 6
    )
    data = cnl.load_data(stripes(12, side=20, noise=600))
    wanted = cnl.fit(data)
    assert any("fastnet" in attempt.name for attempt in wanted.record.tried)
    failing("fsync", 13, KeyboardInterrupt())  # in the second fold
    with pytest.raises(KeyboardInterrupt):
        cnl.fit(data, out="run")
    run = cnl.fit(data, out="run", report=False)
    assert capsys.readouterr().err.count("Going on from the checkpoint") == 2
    assert [one.loss for one in run.record.tried] == [one.loss for one in wanted.record.tried]
    torch.testing.assert_close(run.model.state_dict(), wanted.model.state_dict(), rtol=0, atol=0)
