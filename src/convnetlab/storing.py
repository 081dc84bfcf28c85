"""Making a run in its folder, with its report, within any budget."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from convnetlab import auto, clock, progress
from convnetlab.auto.contest import SECONDS_TO_CLOSE
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import Splits
from convnetlab.destination import INSPECTION, REPORT, check_destination, claim, commit, deposit
from convnetlab.device import Hardware
from convnetlab.errors import InputError
from convnetlab.files import unused_path, write_files
from convnetlab.fitting import fit_run
from convnetlab.inspection import inspect, seconds_to_inspect
from convnetlab.run import Results, Run, open_run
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
            files = _files(run, conditions.hardware, with_report=with_report)
            try:
                check_destination(out, overwrite=overwrite)
            except InputError:
                progress.warn(f"{out} was taken in the meantime, so the run goes beside it.")
                out = unused_path(out)
                deposit(out, files, overwrite=False)
            else:
                commit(out, files)
    run.path = out
    return run


def store(run: Run, folder: Path, *, overwrite: bool, with_report: bool) -> None:
    deposit(folder, _files(run, Hardware.choose(), with_report=with_report), overwrite=overwrite)
    run.path = folder


def inspected(results: Results, folder: Path | None, hardware: Hardware, *, full: bool) -> Results:
    """With saliency maps and attacks, which are kept in the folder for the next time."""
    if results.inspection and (results.inspection.full or not full):
        return results
    if not isinstance(results, Run) and results.record.needs_users_module() and not full:
        return results
    run = results if isinstance(results, Run) else open_run(folder or "")
    try:
        run.inspection = inspect(run, hardware, full=full)
    except InputError as error:
        if full:
            raise
        progress.warn(f"The report goes without saliency and attacks. {error}")
        return run
    if folder:
        write_files({folder / INSPECTION: tensor_bytes(vars(run.inspection))})
    return run


def _files(run: Run, hardware: Hardware, *, with_report: bool) -> dict[str, str | bytes]:
    if not with_report:
        return run.files()
    from convnetlab.reports import page  # Matplotlib is slow to import

    if seconds_to_inspect(run) + SECONDS_TO_CLOSE < clock.seconds_left():
        inspected(run, None, hardware, full=False)
    return run.files() | {REPORT: page(run)}
