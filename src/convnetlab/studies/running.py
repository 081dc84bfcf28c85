"""Running a study's trials: those that are not yet on the shelf."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import replace
from pathlib import Path

from convnetlab.data.image_set import Splits
from convnetlab.runs.folder import claim
from convnetlab.studies.plan import Plan
from convnetlab.studies.results import Study
from convnetlab.studies.summary import summarise
from convnetlab.studies.timing import estimate_time, in_words
from convnetlab.studies.trial import Job, Trial, TrialCache, run_trial
from convnetlab.training.context import RunContext
from convnetlab.training.recipe import Recipe
from convnetlab.utils.errors import InputError, TooLargeError
from convnetlab.utils.files import check_writable, holds_files
from convnetlab.utils.progress import track

logger = logging.getLogger(__name__)

TRIALS = "convnetlab-trials"  # also marks the folder as a study's own


def check_study_folder(folder: Path) -> None:
    check_writable(folder)
    if holds_files(folder) and not (folder / TRIALS).is_dir():
        raise InputError(f"{folder} holds other files. Give --out a new folder, or a study's own.")


def run_study(
    plan: Plan, data: Splits, context: RunContext, folder: Path | None, executor: Executor | None
) -> Study:
    if folder is None:
        return _run(plan, data, context, None, executor)
    check_study_folder(folder)
    with claim(folder) as checkpoints:
        # An executor's workers may be on other machines, so their runs start afresh.
        context = context if executor else replace(context, checkpoints=checkpoints)
        study = _run(
            plan, data, context, TrialCache(folder / TRIALS, data, context.module), executor
        )
        (folder / TRIALS).mkdir(exist_ok=True)
        study.save(folder)
    return study


def _run(
    plan: Plan,
    data: Splits,
    context: RunContext,
    shelf: TrialCache | None,
    executor: Executor | None,
) -> Study:
    jobs = {
        (variant, repeat): Job(recipe, plan.seed(variant, repeat), plan.budgets)
        for repeat in range(plan.seeds)
        for variant, recipe in plan.variants.items()
    }
    trials = {job: trial for job in jobs.values() if shelf and (trial := shelf.get(job))}
    waiting = [job for job in dict.fromkeys(jobs.values()) if job not in trials]

    seconds: dict[Recipe, float] = {}
    refused: dict[Recipe, str] = {}
    for recipe in dict.fromkeys(job.recipe for job in waiting):
        try:
            seconds[recipe] = estimate_time(recipe, data, replace(context, checkpoints=None))
        except TooLargeError as error:
            refused[recipe] = str(error)
    waiting = [job for job in waiting if job.recipe not in refused]
    expected = sum(seconds[job.recipe] for job in waiting)
    kept = f", {len(trials)} of them already done" if trials else ""
    where = "of work in all" if executor else f"on {context.hardware}"
    logger.info(
        f"{len(plan.variants)} variants × {plan.seeds} seeds: {len(jobs)} runs{kept}. "
        f"Expect about {in_words(expected)} {where}."
    )

    with track(context.progress, "Study", expected) as advance:
        for job, trial in _as_they_finish(waiting, data, context, executor):
            trials[job] = trial
            if shelf:
                shelf.put(job, trial)
            if context.checkpoints:
                shutil.rmtree(context.checkpoints / job.digest(), ignore_errors=True)
            advance(seconds[job.recipe])

    outcomes = {
        variant: refused.get(recipe) or [trials[jobs[variant, n]] for n in range(plan.seeds)]
        for variant, recipe in plan.variants.items()
    }
    return summarise(plan, data, outcomes)


def _as_they_finish(
    jobs: Sequence[Job], data: Splits, context: RunContext, executor: Executor | None
) -> Iterator[tuple[Job, Trial]]:
    if executor is None:
        yield from ((job, run_trial(job, data, context)) for job in jobs)
        return
    context = replace(context, progress=None)  # a callback may not survive pickling
    futures = {executor.submit(run_trial, job, data, context): job for job in jobs}
    try:
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        for future in futures:
            future.cancel()
