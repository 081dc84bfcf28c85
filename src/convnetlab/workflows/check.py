"""`check`: the faults of a data set, with a quickly fitted model to find wrong labels."""

import logging
from dataclasses import replace
from typing import Any

import torch

from convnetlab.data.image_set import Splits
from convnetlab.data.loading import ReadOptions, load_for_training, load_unchecked
from convnetlab.data.readers.sources import DataSource
from convnetlab.data.splitting import assign_folds
from convnetlab.runs.audit import Audit
from convnetlab.runs.findings import HeldOutScores, find_faults
from convnetlab.selection.policy import select_quickly
from convnetlab.selection.probes import stable_subset
from convnetlab.selection.scoring import Scored
from convnetlab.selection.search import ModelSearch
from convnetlab.tasks.predictions import find_rows
from convnetlab.training.context import RunContext
from convnetlab.utils.device import Hardware
from convnetlab.utils.progress import ProgressCallback, track
from convnetlab.utils.terminal import show_bars

logger = logging.getLogger(__name__)

_MOST_TO_LEARN_FROM = 6000  # the other images are only predicted, so the cost stays linear
_MOST_AT_FULL_SIZE = 3000
_PREDICTED_AT_ONCE = 8192


def check(
    data: DataSource | Splits,
    *,
    seed: int = 0,
    device: str = "auto",
    progress: ProgressCallback = show_bars,
    **reading: Any,
) -> Audit:
    """Find unreadable files, copies, leaks and likely wrong labels.

    `reading` takes the options of `load_data`.
    """
    context = RunContext(seed, Hardware.choose(device), progress=progress)
    options = ReadOptions(**reading)
    paths: dict[str, str] = {}
    if isinstance(data, Splits):
        splits = load_for_training(data, options, progress)
    else:
        splits, listing = load_unchecked(data, options, progress)
        if isinstance(listing.images, list):
            paths = {e.name: str(p) for e, p in zip(listing.examples, listing.images, strict=True)}

    scores, judge = _test_labels(splits, context)
    names = [paths.get(name, name) for _, images in splits.items() for name in images.names]
    findings, thumbnails = find_faults(splits, scores, names)
    skipped = {paths.get(name, name): reason for name, reason in splits.skipped.items()}
    unreadable = tuple(
        paths.get(name, name)
        for name, reason in splits.skipped.items()
        if splits is data or name in paths or reason.startswith("there is no such file")
    )
    findings = findings.model_copy(update={"skipped": skipped, "unreadable": unreadable})
    return Audit(splits.name, len(names), findings, thumbnails, judge, splits.grouping)


def _test_labels(data: Splits, context: RunContext) -> tuple[HeldOutScores, str]:
    """Predict every image with a model that was not trained on it. Also describe that model."""
    whole = data.pool + data.test
    rows, none = stable_subset(whole, _MOST_TO_LEARN_FROM), whole.take(slice(0))
    subset, judge = replace(data, train=whole.take(rows), val=none, test=none), None
    if (assign_folds(subset.train, 3, context.seed) >= 0).any():
        full_size = len(whole) <= _MOST_AT_FULL_SIZE
        judge = select_quickly(ModelSearch(subset, context), full_size=full_size)
    if not isinstance(judge, Scored):
        logger.warning("The labels were not tested: no model could be fitted to these images.")
        return HeldOutScores.of(rows[:0], none.predicted(torch.empty(0, len(data.classes)))), "none"

    parts = [
        HeldOutScores.of(rows[find_rows(judge.held_out.ids, subset.train.ids)], judge.held_out)
    ]
    others = (~torch.isin(torch.arange(len(whole)), rows)).nonzero()[:, 0]
    with track(context.progress, "Testing labels", len(others)) as advance:
        for chunk in others.split(_PREDICTED_AT_ONCE) if len(others) else ():
            parts.append(HeldOutScores.of(chunk, judge.result.predict(whole.take(chunk), context)))
            advance(len(chunk))
    description = f"{judge.name}, which agrees with {1 - judge.error:.1%} of them"
    return HeldOutScores.joined(parts), description
