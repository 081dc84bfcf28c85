"""Runs as each format version stored them. Never make these again: add a folder for a new version.

They were fitted on the tests' own stripes.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import convnetlab as cnl
from convnetlab.runs.record import FORMAT_VERSION

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(record.parent for record in STORED.glob("*/*/run.json"))


def opened(folder):
    module = nn.Sequential(nn.Flatten(), nn.Linear(768, 3)) if folder.name == "custom" else None
    return cnl.open_run(shutil.copytree(folder, Path(folder.parent.name, folder.name)), module)


def test_every_version_has_a_run_of_each_kind():
    kinds = [
        {path.name for path in (STORED / f"v{n + 1}").iterdir()} for n in range(FORMAT_VERSION)
    ]
    assert all(own == kinds[0] for own in kinds)


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("folder", RUNS, ids=lambda p: f"{p.parent.name}-{p.name}")
def test_a_stored_run_gives_its_stored_predictions_and_its_page(folder):
    run, stored = opened(folder), load_file(folder / "evidence.safetensors")
    wanted = stored["test_probabilities"][stored["sample_rows"]]
    torch.testing.assert_close(
        run.model.probabilities(stored["samples"]), wanted, atol=1e-3, rtol=0
    )
    assert run.metrics == json.loads((folder / "run.json").read_text("utf-8"))["metrics"]
    assert f"{run.metrics['accuracy']:.1%}" in cnl.report(run).read_text("utf-8")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_knows_its_images_when_saved_again_or_in_an_ensemble(version, write_folders):
    photos = write_folders(Path("stripes"), per_class=12)
    one, other = (opened(STORED / f"v{version}" / name) for name in ("inspected", "members"))
    for run in (cnl.open_run(one.save("again")), cnl.ensemble([one, other, "again"])):
        found = cnl.evaluate(run, photos)
        assert (found["count"], found["accuracy"]) == (
            run.metrics["count"],
            run.metrics["accuracy"],
        )
        assert run.held_out["count"] == one.record.data.counts["val"]


@pytest.mark.parametrize("size", [16, 20])
def test_what_a_run_of_version_1_has_seen_is_no_test_of_a_model_built_on_it(size, write_folders):
    source = opened(STORED / "v1" / "inspected")
    data = cnl.load_data(
        write_folders(Path("stripes"), per_class=12), image_size=size, split_seed=2
    )
    new = set(data.test.names) & set(source.record.data.split["test"])
    run = cnl.fit(data, model=source)
    assert set(run.record.data.split["test"]) == new != set(data.test.names)
    assert cnl.evaluate(run, "stripes")["count"] == len(new)


@pytest.mark.parametrize("summary", sorted(STORED.glob("*/*/study.json")))
def test_a_stored_study_gives_its_page(summary):
    assert "dropout=0.5" in cnl.report(summary.parent, out="page.html").read_text("utf-8")
