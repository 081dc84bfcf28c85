"""`report`: the page of a run, a study or a check."""

import logging
import shlex
from pathlib import Path

from convnetlab.reports import write_page
from convnetlab.runs.audit import Audit
from convnetlab.runs.folder import INSPECTION, REPORT
from convnetlab.runs.inspection import inspect, seconds_to_inspect
from convnetlab.runs.record import check_holds
from convnetlab.runs.run import Run, RunResults, open_results, open_run
from convnetlab.selection.budget import SECONDS_TO_SAVE
from convnetlab.studies.results import SUMMARY, Study, open_study
from convnetlab.utils.deadline import NO_DEADLINE, Deadline
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath, as_path, write_files
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.terminal import show_bars

logger = logging.getLogger(__name__)


def report(
    source: Run | Study | Audit | StrPath,
    *,
    full: bool = False,
    device: str = "auto",
    out: StrPath | None = None,
    progress: ProgressCallback = show_bars,
) -> Path:
    """Write the HTML page of a run, a study or a check, and return its path.

    With `full`, a run's whole sample of test images meets the strongest attack.
    """
    subject: RunResults | Study | Audit
    if isinstance(source, Audit):
        subject, folder = source, None
    elif isinstance(source, Run | Study):
        subject, folder = source, None if out else source.path
        if out is None:
            source.check_stored()
    else:
        folder = as_path(source)
        subject = open_study(folder) if (folder / SUMMARY).exists() else open_results(folder)
    page = as_path(out) if out else folder / REPORT if folder else None
    if page is None or page.suffix.lower() not in {".html", ".htm"}:
        raise InputError("Say which .html file the page goes to, as in out='page.html'.")
    if isinstance(subject, RunResults):
        subject = _add_inspection(subject, folder, Hardware.choose(device), progress, full=full)
    return write_page(subject, page)


def add_report(
    run: Run, hardware: Hardware, progress: ProgressCallback, deadline: Deadline = NO_DEADLINE
) -> None:
    """Write the page of a run that is saved already, so that no failure here can lose it."""
    assert run.path
    try:
        if seconds_to_inspect(run.record) + SECONDS_TO_SAVE < deadline.seconds_left():
            _add_inspection(run, run.path, hardware, progress, full=False)
        check_holds(run.path, run.record)
        write_page(run, run.path / REPORT)
    except Exception as error:
        logger.warning(
            f"The run is saved, but its report failed ({type(error).__name__}: {error}). "
            f"To try again: convnetlab report {shlex.quote(str(run.path))}"
        )


def _add_inspection(
    results: RunResults,
    folder: Path | None,
    hardware: Hardware,
    progress: ProgressCallback,
    *,
    full: bool,
) -> RunResults:
    """Add saliency maps and attacks to a run, and keep them in its folder for the next time."""
    if results.inspection and (results.inspection.full or not full):
        return results
    if not isinstance(results, Run) and results.record.needs_custom_module() and not full:
        return results
    run = results if isinstance(results, Run) else open_run(folder or "")
    try:
        run.inspection = inspect(run.model, run.record, run.evidence, hardware, progress, full=full)
    except (InputError, RuntimeError, MemoryError) as error:
        if full:
            raise
        logger.warning(f"The report goes without saliency and attacks. {error}")
        return run
    if folder:
        check_holds(folder, run.record)
        write_files({folder / INSPECTION: run.inspection.to_bytes()})
    return run
