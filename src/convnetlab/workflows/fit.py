"""`fit`: load the data, choose and fit a model, test it once, save it and write its report."""

import logging
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from convnetlab.data.image_set import Splits
from convnetlab.data.loading import ReadOptions, load_for_training
from convnetlab.data.readers.sources import DataSource, source_name
from convnetlab.data.seen import Seen
from convnetlab.runs.evidence import Evidence
from convnetlab.runs.findings import SUSPECTS_IN_A_RUN, HeldOutScores, find_faults
from convnetlab.runs.folder import check_destination, claim_for_run, commit, default_folder
from convnetlab.runs.provenance import with_sources, without_seen_by_sources
from convnetlab.runs.record import DataRecord, Record, library_versions
from convnetlab.runs.run import Run
from convnetlab.selection.budget import SECONDS_TO_SAVE
from convnetlab.selection.effort import Effort, effort_named
from convnetlab.selection.request import ModelChoice, RecipeSource, Request
from convnetlab.selection.search import ModelSearch
from convnetlab.selection.select import select_model
from convnetlab.tasks.label_noise import LabelNoise
from convnetlab.tasks.predictions import find_rows
from convnetlab.training.context import RunContext
from convnetlab.training.torchrun import as_leader, follow, join_ranks
from convnetlab.utils.deadline import NO_DEADLINE, Deadline
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath, as_path, is_path, unused_path
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.terminal import show_bars
from convnetlab.workflows.report import add_report

logger = logging.getLogger(__name__)

_FEWEST_SECONDS = SECONDS_TO_SAVE + 2


def fit(
    data: DataSource | Splits,
    recipe: RecipeSource | Request = None,
    *,
    model: ModelChoice = None,
    effort: str = "normal",
    seed: int = 0,
    device: str = "auto",
    out: StrPath | None = None,
    runs_folder: StrPath | None = None,
    overwrite: bool = False,
    report: bool = True,
    budget: float | Deadline | None = None,
    progress: ProgressCallback = show_bars,
    **options: Any,
) -> Run:
    """Train a classifier and score it once on the test set.

    `model` is a net's name, `timm/NAME`, an earlier run or your own module; by default the best of
    several is chosen, with an `effort` of quick, normal or best. `options` are those of
    `load_data`, and settings such as `epochs=5`, which are laid over the recipe.
    `budget` is the most seconds to take.

    The run is stored in `out` or, without that, in a new folder within `runs_folder`, if given.
    """
    reading, settings = ReadOptions.split_off(options)
    request = recipe if isinstance(recipe, Request) else Request.of(recipe, model, settings)
    request.validate()
    level = effort_named(effort)
    deadline = budget if isinstance(budget, Deadline) else Deadline.after(budget)
    deadline.require(_FEWEST_SECONDS)
    context = RunContext(seed, Hardware.choose(device), deadline, progress, request.module)

    # Identifies this call, to find its interrupted folder and to check that all ranks agree.
    job = ascii((str(data) if is_path(data) else None, request.settings, reading, seed, effort))
    context = join_ranks(context, device, job)
    if context.ranks.rank > 0:
        return follow(context)  # under torchrun, the other ranks only help to train

    with as_leader(context.ranks):
        folder = None if out is None else as_path(out)
        if folder is None and runs_folder is not None:
            folder, overwrite = default_folder(as_path(runs_folder) / source_name(data), job), False
        with (
            claim_for_run(folder, job, overwrite=overwrite)
            if folder
            else nullcontext() as checkpoints
        ):
            splits = load_for_training(data, reading, progress, deadline, level.largest_side)
            run = _fit_and_test(request, level, splits, replace(context, checkpoints=checkpoints))
            if folder:
                _save(run, folder, overwrite=overwrite)
        if folder and report:
            add_report(run, context.hardware, progress, deadline)
    return context.ranks.broadcast(run)


def _fit_and_test(request: Request, effort: Effort, data: Splits, context: RunContext) -> Run:
    """Select and fit a model, score it on the test set, and assemble the run."""
    sizes = ", ".join(f"{len(images):,} {split}" for split, images in data.items())
    logger.info(f"{data.name}: {len(data.classes)} classes; images: {sizes}")
    if data.grouping:
        logger.info(data.grouping)

    # A run that the model builds on may have seen some of the test images.
    full_test, data = data.test, without_seen_by_sources(data, request.recipes())
    left_out = full_test.take(~torch.isin(full_test.ids, data.test.ids))

    started = time.perf_counter()
    search = ModelSearch(data, with_sources(context, request.recipes()))
    winner = select_model(request, search, effort)
    result, seconds = winner.result, time.perf_counter() - started

    # Time was kept back for this. If that proves too little, being late beats losing the model.
    test = result.predict(data.test, replace(context, deadline=NO_DEADLINE))
    metrics = test.metrics(data.leaks())
    inherited = [part.model.seen for part in (result, *result.members)]
    if len(left_out):
        metrics["left_out"] = len(left_out)
        metrics["leaks"]["count"] += len(left_out)
        inherited.insert(0, Seen.of(left_out))

    # Test labels are not judged: mending those that the model disputes would flatter it.
    noise = LabelNoise.fit(result.held_out)
    scores = HeldOutScores.of(find_rows(result.held_out.ids, data.pool.ids), result.held_out, noise)
    findings, thumbnails = find_faults(
        data, scores, noise, data.pool.names + data.test.names, SUSPECTS_IN_A_RUN
    )

    record = Record(
        **dict(result.spec),
        seed=context.seed,
        versions=library_versions(),
        notes=(*search.log.notes, *result.notes),
        tried=search.log.attempts(winner),
        metrics=metrics,
        cost=result.measure_cost(data.test) | {"training_seconds": seconds},
        history=result.history,
        findings=findings,
        data=DataRecord.of(data, result.class_counts),
    )
    evidence = Evidence.collect(data, result.held_out, test, inherited, thumbnails)
    return Run(record, evidence, result.model.cpu())


def _save(run: Run, folder: Path, *, overwrite: bool) -> None:
    """Store the run in its claimed folder, or beside it if other files have been put there."""
    try:
        check_destination(folder, overwrite=overwrite)
    except InputError:
        logger.warning(f"{folder} was taken in the meantime, so the run goes beside it.")
        run.save(unused_path(folder))
    else:
        commit(folder, run.files())
        run.path = folder
