"""Nothing that took time or a person's care is lost or mixed up."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import convnetlab as cnl
from convnetlab.models.backbones.timm import TimmFeatures


def test_corrected_predictions_are_replaced_only_on_request(stored_run, photos, cli):
    command, table = ("predict", stored_run, photos, "--out", "labels.csv"), Path("labels.csv")
    assert cli(*command).status == cli(*command).status == 0
    written = table.read_text()
    table.write_text(corrected := written.replace(",down,", ",plain,", 1))
    assert "--overwrite" in cli(*command).err
    assert table.read_text() == corrected != written
    assert cli(*command, "--overwrite").status == 0
    assert table.read_text() == written


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_every_path_in_the_table_of_predictions_opens(stored_run, photos, cli):
    names = [os.fsdecode(b"caf\xe9.png"), "=1+1.png"]
    for name in names:
        shutil.copy(next(photos.glob("*/*")), name)
    assert cli("predict", stored_run, *names, "--out", "labels.csv").status == 0
    with Path("labels.csv").open(encoding="utf-8", errors="surrogateescape") as file:
        paths = [row["path"] for row in csv.DictReader(file)]
    assert [Path(path).name for path in paths if Path(path).is_file()] == names
    assert not paths[1].startswith("=")


def test_a_studys_table_that_was_changed_is_kept(data, tiny):
    plan = {"base": tiny, "variants": {"a": {}, "b": {"dropout": 0.5}}}
    for seeds in (1, 2):
        cnl.study(plan, data, seeds=seeds, out="study", report=False)
    assert [path.name for path in Path("study").glob("*.csv")] == ["study.csv"]
    Path("study/study.csv").write_text("my notes")
    cnl.study(plan, data, seeds=2, out="study", report=False)
    assert Path("study/study-edited.csv").read_text() == "my notes"


@pytest.mark.parametrize(
    "failing", ["convnetlab.reports.pages.render_page", "convnetlab.runs.inspection.explain"]
)
@pytest.mark.parametrize("error", [MemoryError, KeyError, KeyboardInterrupt])
def test_a_run_outlasts_any_failure_of_its_report(data, tiny, monkeypatch, failing, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(failing, fail)
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            cnl.fit(data, **tiny, out="run")
    else:
        cnl.fit(data, **tiny, out="run")
    assert cnl.open_run("run").metrics["count"] == len(data.test)


@pytest.mark.usefixtures("small_backbones")
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_a_candidate_that_fails_is_passed_over(stripes, monkeypatch, error):
    groups = TimmFeatures.groups

    def fail_on_large_batches(net, pixels):
        if len(pixels) > 1 and pixels.shape[2] > 112:
            raise error
        return groups(net, pixels)

    monkeypatch.setattr(TimmFeatures, "groups", fail_on_large_batches)
    run = cnl.fit(stripes(20, side=64, noise=5))
    assert run.recipe["size"] == 112
    assert any("memory" in attempt.outcome.lower() for attempt in run.record.tried)


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
@pytest.mark.parametrize("redirection", [">&- 2>&-", "2>&1 | true"])
def test_a_fit_finishes_when_no_one_reads_its_output(photos, redirection):
    line = f'"$0" -m convnetlab fit "$1" --model mlp --epochs 1 --out run {redirection}'
    subprocess.run(["sh", "-c", line, sys.executable, photos], check=False)
    assert cnl.open_run("run").model_name == "mlp"
    assert Path("run/report.html").exists()


def test_a_run_whose_folder_holds_another_by_now_is_not_taken_for_it(data, hard_data, tiny):
    first = cnl.fit(data, **tiny, out="run")
    cnl.fit(hard_data, **tiny, out="run", overwrite=True)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    for use in (lambda: cnl.report(first, full=True), lambda: cnl.fit(data, model=first)):
        with pytest.raises(cnl.InputError, match="no longer holds"):
            use()
    assert f"{first.metrics['accuracy']:.1%}" in cnl.report(first, out="own.html").read_text(
        "utf-8"
    )
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_nor_is_a_study(data, tiny):
    plan = {"base": tiny, "variants": {"a": {}, "b": {"dropout": 0.5}}}
    first, second = (cnl.study(plan, data, seeds=n, out="study", report=False) for n in (1, 2))
    assert cnl.report(second).exists()
    with pytest.raises(cnl.InputError, match="no longer holds"):
        cnl.report(first)
