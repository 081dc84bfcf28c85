import re
import subprocess
import sys
from pathlib import Path

import pytest

import convnetlab as cnl
from convnetlab.utils import terminal
from convnetlab.utils.progress import track
from convnetlab.utils.terminal import show_bars


def test_a_callback_hears_each_stage_from_start_to_end(photos, tiny):
    updates = []
    cnl.fit(photos, **tiny, progress=updates.append)
    assert [u.stage for u in updates if u.is_last] == [
        "Reading images",
        "Training",
        "Predicting",
        "Predicting",
    ]
    training = [u.done / u.total for u in updates if u.stage == "Training"]
    assert training == pytest.approx([step / 12 for step in (*range(13), 12)])


def test_a_callback_can_cancel_a_search(data):
    class CancelledError(Exception):
        pass

    def cancel(update):
        if update.stage == "Training" and update.done:
            raise CancelledError

    with pytest.raises(CancelledError):
        cnl.fit(data, progress=cancel, out="run")
    assert not Path("run/run.json").exists()


def test_messages_are_log_records_that_are_shown_unless_quiet(data, tiny, caplog, capsys):
    with cnl.quiet():
        cnl.fit(data, **tiny)
    assert (caplog.messages, capsys.readouterr().err) == ([], "")
    cnl.fit(data, **tiny)
    assert capsys.readouterr().err.splitlines() == caplog.messages
    assert "3 classes" in caplog.messages[0]


def test_a_program_that_prints_its_own_log_gets_each_message_once():
    program = (
        "import logging, convnetlab.utils.terminal; logging.basicConfig(format='[%(message)s]');"
        "logging.getLogger('convnetlab.data').info('hello')"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", program], stderr=subprocess.STDOUT
    ).split() == [b"[hello]"]


def test_bars_nest_and_leave_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr(terminal._console, "_force_terminal", True)
    monkeypatch.setattr(terminal._console, "is_interactive", True)
    monkeypatch.setitem(terminal._console._environ, "TERM", "xterm")
    for _ in range(2):
        with track(show_bars, "Outer", 2), track(show_bars, "Inner", 4) as advance:
            advance(1)
            terminal._bars.refresh()
        assert re.search(r"Outer.*0%.*\n.*Inner.*25%", capsys.readouterr().err)
        assert not terminal._bars.live.is_started
