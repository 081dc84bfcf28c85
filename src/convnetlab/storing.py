"""Making a run in its folder, with its report, within any budget."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from convnetlab import auto, clock, progress
from convnetlab.audit import Audit
from convnetlab.auto.contest import SECONDS_TO_CLOSE
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import Splits
from convnetlab.destination import INSPECTION, REPORT, check_destination, claim, commit
from convnetlab.device import Hardware
from convnetlab.errors import InputError
from convnetlab.files import unused_path, write_files
from convnetlab.fitting import fit_run
from convnetlab.inspection import inspect, seconds_to_inspect
from convnetlab.run import Results, Run, check_holds, open_run
from convnetlab.studies.results import Study
from convnetlab.tensorfiles import tensor_bytes


def fit_in_time(
    given: Mapping[str, Any],
    load: Callable[[], Splits],
    conditions: Conditions,
    *,
    out: Path | None,
    overwrite: bool,
    with_report: bool,
    budget: float | None,
    spent: float = 0,
    job: str = "",
) -> Run:
    """All is checked before `load` is called. Of the budget, `spent` seconds are gone already."""
    auto.check_settings(given)
    if budget is not None and not budget > 0:
        raise InputError(f"The budget must be a number of seconds above zero, not {budget}.")
    with clock.within(inf if budget is None else budget - spent):
        clock.require(SECONDS_TO_CLOSE + 2)
        if out is None:
            return fit_run(given, load(), conditions)
        check_destination(out, overwrite=overwrite)
        with claim(out, job) as checkpoints:
            check_destination(out, overwrite=overwrite)  # now that no one else can write there
            run = fit_run(given, load(), replace(conditions, checkpoints=checkpoints))
            try:
                check_destination(out, overwrite=overwrite)
            except InputError:
                progress.warn(f"{out} was taken in the meantime, so the run goes beside it.")
                run.save(unused_path(out))
            else:
                commit(out, run.files())
                run.path = out
        if with_report:
            add_report(run, conditions.hardware)
    return run


def add_report(run: Run, hardware: Hardware) -> None:
    """Write the page of a run that is saved already, so that no failure here can lose it."""
    assert run.path
    try:
        if seconds_to_inspect(run) + SECONDS_TO_CLOSE < clock.seconds_left():
            inspected(run, run.path, hardware, full=False)
        check_holds(run.path, run.record)
        write_page(run, run.path / REPORT)
    except Exception as error:
        progress.warn(
            f"The run is saved, but its report failed ({type(error).__name__}: {error}). "
            f"To try again: convnetlab report {shlex.quote(str(run.path))}"
        )


def write_page(subject: Results | Study | Audit, path: Path) -> Path:
    from convnetlab.reports import page  # Matplotlib is slow to import

    write_files({path: page(subject)})
    return path


def inspected(results: Results, folder: Path | None, hardware: Hardware, *, full: bool) -> Results:
    """With saliency maps and attacks, which are kept in the folder for the next time."""
    if results.inspection and (results.inspection.full or not full):
        return results
    if not isinstance(results, Run) and results.record.needs_users_module() and not full:
        return results
    run = results if isinstance(results, Run) else open_run(folder or "")
    try:
        run.inspection = inspect(run, hardware, full=full)
    except (InputError, RuntimeError, MemoryError) as error:
        if full:
            raise
        progress.warn(f"The report goes without saliency and attacks. {error}")
        return run
    if folder:
        check_holds(folder, run.record)
        write_files({folder / INSPECTION: tensor_bytes(vars(run.inspection))})
    return run
