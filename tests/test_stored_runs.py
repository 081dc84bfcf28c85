"""Runs as each format version stored them. Never make these again: add a folder for a new version.

They were fitted on the tests' own stripes.
"""

from pathlib import Path

import pytest
import torch

import convnetlab as cnl
from convnetlab.run import FORMAT_VERSION

STORED = Path(__file__).with_name("stored")


def test_every_version_has_its_runs():
    assert {path.name for path in STORED.iterdir()} == {f"v{n + 1}" for n in range(FORMAT_VERSION)}


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("record", sorted(STORED.glob("*/*/run.json")), ids=lambda p: p.parent.name)
def test_a_stored_run_gives_its_stored_predictions_and_its_page(record):
    run = cnl.open_run(record.parent)
    wanted = run.evidence.test_probabilities[run.evidence.sample_rows]
    found = run.model.probabilities(run.evidence.samples)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
    run.path = None  # so that nothing is written beside it
    assert f"{run.metrics['accuracy']:.1%}" in cnl.report(run, out="page.html").read_text("utf-8")


@pytest.mark.parametrize("summary", sorted(STORED.glob("*/*/study.json")))
def test_a_stored_study_gives_its_page(summary):
    assert "dropout=0.5" in cnl.report(summary.parent, out="page.html").read_text("utf-8")
