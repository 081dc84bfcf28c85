"""The course of a study: tune, then run seeds until each variant is settled or at its limit."""

import logging
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch

from convnetlab.data.image_set import Splits
from convnetlab.runs.folder import claim
from convnetlab.studies.comparison import Comparison
from convnetlab.studies.plan import Plan
from convnetlab.studies.results import Study
from convnetlab.studies.runner import TrialRunner
from convnetlab.studies.stopping import default_limit, looks_up_to
from convnetlab.studies.summary import summarise
from convnetlab.studies.timing import estimate_time, in_words
from convnetlab.studies.trial import SEEDS_WITH_CURVES, Job, Trial, TrialCache
from convnetlab.studies.tuning import Tuner, scale_to_data, shrink_once
from convnetlab.studies.workers import on_devices, worker_devices
from convnetlab.training.context import RunContext
from convnetlab.utils.device import cpu_threads
from convnetlab.utils.errors import InputError, TooLargeError
from convnetlab.utils.files import check_writable, holds_files

logger = logging.getLogger(__name__)

TRIALS = "convnetlab-trials"  # also marks the folder as a study's own


def check_study_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but a study."""
    check_writable(folder)
    if holds_files(folder) and not (folder / TRIALS).is_dir():
        raise InputError(f"{folder} holds other files. Give --out a new folder, or a study's own.")


def run_study(
    plan: Plan,
    data: Splits,
    context: RunContext,
    folder: Path | None,
    executor: Executor | None,
    *,
    processes: bool = False,
) -> Study:
    """Run a study, and store it in the folder if there is one.

    Without an executor, `processes` allows one for each GPU or core, where that saves time.
    """
    plan = scale_to_data(plan, data)
    data = shrink_once(data, plan)
    with ExitStack() as stack:
        cache = None
        if folder:
            check_study_folder(folder)
            context = replace(context, checkpoints=stack.enter_context(claim(folder)))
            cache = TrialCache(folder / TRIALS, data, context.module)
        first_look = plan.options.seeds or looks_up_to(plan.options.max_seeds or 10**6)[0]
        threads, may_spread = torch.get_num_threads(), processes and not executor
        with cpu_threads(1 if may_spread else threads):  # as a worker would run
            seconds = _estimate_seconds(plan, data, context)
        expected = sum(seconds) * first_look
        if may_spread:
            devices = worker_devices(context.hardware, data, seconds, first_look)
            executor = stack.enter_context(on_devices(devices))
            expected /= len(devices) or threads
        further = (
            "" if plan.options.seeds else " Tuning and further seeds take up to a few times that."
        )
        logger.info(
            f"{len(plan.variants)} variants × {first_look} seeds. Expect about "
            f"{in_words(expected)}.{further}"
        )
        runner = TrialRunner(data, context, cache, executor)
        tuner = Tuner(plan, runner)
        plan = tuner.tune()
        comparison = _run_until_settled(plan, runner, first_look)
        study = Study(summarise(comparison, tuner.notes, tuner.sweeps))
        if folder:
            (folder / TRIALS).mkdir(exist_ok=True)
            study.save(folder)
    return study


def _estimate_seconds(plan: Plan, data: Splits, context: RunContext) -> list[float]:
    """Time each variant's run. A setting that cannot work on this data raises its error here."""
    seconds = []
    for recipe in plan.recipes():
        with suppress(TooLargeError):  # its trials will say so
            seconds.append(estimate_time(recipe, data, replace(context, checkpoints=None)))
    return seconds


def _run_until_settled(plan: Plan, runner: TrialRunner, first_look: int) -> Comparison:
    options, counts = plan.options, dict.fromkeys(plan.variants, first_look)
    while True:
        trials = _run_seeds(plan, runner, counts)
        baseline, looks = trials[plan.baseline][0], tuple[int, ...]()
        if not (options.seeds or baseline.has_failed):
            looks = looks_up_to(options.max_seeds or default_limit(baseline.facts["cost"]))
        comparison = Comparison(plan, runner.data, trials, looks)
        names = [name for name in comparison.unsettled() if counts[name] < max(looks, default=0)]
        if not names:
            return comparison
        for name in names:
            counts[name] = next(seeds for seeds in looks if seeds > counts[name])
        counts[plan.baseline] = max(counts.values())
        logger.info(f"More seeds, up to {counts[plan.baseline]}, for {len(names)} of the variants.")


def _run_seeds(
    plan: Plan, runner: TrialRunner, counts: Mapping[str, int]
) -> dict[str, list[Trial]]:
    epsilons = tuple(sorted(plan.options.attack))
    jobs = {
        (name, repeat): Job(
            variant.recipe, plan.seed(name, repeat), epsilons, has_curves=repeat < SEEDS_WITH_CURVES
        )
        for repeat in range(max(counts.values()))
        for name, variant in plan.variants.items()
        if repeat < counts[name]
    }
    trials = dict(zip(jobs, runner.run(list(jobs.values()), "Study"), strict=True))
    return {
        name: [trials[name, repeat] for repeat in range(count)] for name, count in counts.items()
    }
