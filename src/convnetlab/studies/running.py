"""Running a study's trials: those that are not yet on the shelf."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from functools import partial
from pathlib import Path

from convnetlab import progress
from convnetlab.data.imageset import Splits
from convnetlab.device import Hardware
from convnetlab.errors import InputError, TooLargeError
from convnetlab.files import check_writable, holds_files
from convnetlab.nets.custom import UsersModel
from convnetlab.recipe import Recipe
from convnetlab.studies.plan import Plan
from convnetlab.studies.results import Study
from convnetlab.studies.summary import summarise
from convnetlab.studies.timing import in_words, rehearse
from convnetlab.studies.trial import Job, Shelf, Trial, run_trial

TRIALS = "convnetlab-trials"  # also marks the folder as a study's own


def check_study_folder(folder: Path) -> None:
    check_writable(folder)
    if holds_files(folder) and not (folder / TRIALS).is_dir():
        raise InputError(f"{folder} holds other files. Give --out a new folder, or a study's own.")


def run_study(
    plan: Plan,
    data: Splits,
    hardware: Hardware,
    module: UsersModel | None,
    folder: Path | None,
    executor: Executor | None,
) -> Study:
    jobs = {
        (variant, repeat): Job(recipe, plan.seed(variant, repeat), plan.budgets)
        for repeat in range(plan.seeds)
        for variant, recipe in plan.variants.items()
    }
    shelf = Shelf(folder / TRIALS, data, module) if folder else None
    trials = {job: trial for job in jobs.values() if shelf and (trial := shelf.get(job))}
    waiting = [job for job in dict.fromkeys(jobs.values()) if job not in trials]

    seconds: dict[Recipe, float] = {}
    refused: dict[Recipe, str] = {}
    for recipe in dict.fromkeys(job.recipe for job in waiting):
        try:
            seconds[recipe] = rehearse(recipe, data, hardware, module)
        except TooLargeError as error:
            refused[recipe] = str(error)
    waiting = [job for job in waiting if job.recipe not in refused]
    expected = sum(seconds[job.recipe] for job in waiting)
    kept = f", {len(trials)} of them already done" if trials else ""
    progress.say(
        f"{len(plan.variants)} variants × {plan.seeds} seeds: {len(jobs)} runs{kept}. "
        f"Expect about {in_words(expected)}{' of work in all' if executor else ''} on {hardware}."
    )

    work = partial(run_trial, data=data, hardware=hardware, module=module)
    with progress.bar("Study", expected) as advance:
        for job, trial in _as_they_finish(work, waiting, executor):
            trials[job] = trial
            if shelf:
                shelf.put(job, trial)
            advance(seconds[job.recipe])

    outcomes = {
        variant: refused.get(recipe) or [trials[jobs[variant, n]] for n in range(plan.seeds)]
        for variant, recipe in plan.variants.items()
    }
    study = summarise(plan, data, outcomes)
    if folder:
        (folder / TRIALS).mkdir(parents=True, exist_ok=True)
        study.save(folder)
    return study


def _as_they_finish(
    work: Callable[[Job], Trial], jobs: Sequence[Job], executor: Executor | None
) -> Iterator[tuple[Job, Trial]]:
    if executor is None:
        yield from ((job, work(job)) for job in jobs)
        return
    futures = {executor.submit(work, job): job for job in jobs}
    try:
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        for future in futures:
            future.cancel()
