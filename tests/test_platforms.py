"""What differs on macOS and Windows, simulated here."""

import io
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch
import typer
from torch.torch_version import TorchVersion

from convnetlab.cli.commands import app
from convnetlab.training import torchrun
from convnetlab.training.context import RunContext
from convnetlab.utils.device import Hardware


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    return lambda version: monkeypatch.setattr(torch, "__version__", TorchVersion(version))


@pytest.mark.parametrize(
    ("version", "device"), [("2.11.0", "cpu"), ("2.13.1", "cpu"), ("2.14.0", "mps"), ("3.0", "mps")]
)
def test_auto_takes_mps_only_where_its_gradients_are_right(mac, version, device):
    mac(version)
    assert Hardware.choose("auto").device.type == device
    assert Hardware.choose("mps").device.type == "mps"


def test_ranks_on_a_mac_take_the_cpu(mac, monkeypatch, cli):
    mac("2.14.1")
    for name in ("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    alone = SimpleNamespace(size=1, messages=None)
    monkeypatch.setattr(torchrun, "_connect", lambda backend: alone)
    monkeypatch.setattr("torch.distributed.all_gather_object", lambda *_, **__: None)
    context = torchrun.join_ranks(RunContext(0, Hardware.choose()), "auto", "job")
    assert (context.hardware.device.type, context.ranks) == ("cpu", alone)
    assert "Ranks cannot share MPS" in cli("fit", "digits", "--device", "mps").err


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii"])
@pytest.mark.parametrize("name", ["", *typer.main.get_command(app).commands])
def test_help_is_shown_in_a_legacy_code_page(cli, name, encoding):
    with redirect_stdout(io.TextIOWrapper(written := io.BytesIO(), encoding)):
        assert cli(*name.split(), "--help").status == 0
        sys.stdout.flush()
        assert f"convnetlab {name}" in written.getvalue().decode(encoding)
