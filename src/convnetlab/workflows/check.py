"""`check`: the faults of a data set, with a quickly fitted model to find wrong labels."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from convnetlab.data.decoding.decode import read_header
from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.data.loading import ReadOptions, load_for_training, load_unchecked
from convnetlab.data.oddities import find_dark_and_blurred, find_foreign
from convnetlab.data.readers.sources import DataSource
from convnetlab.data.shortcuts import Shortcut, find_shortcuts
from convnetlab.data.splitting import assign_folds, stable_subset
from convnetlab.models.backbones.base import LAST, find_transfer_net
from convnetlab.runs.audit import Audit
from convnetlab.runs.findings import HeldOutScores, find_faults
from convnetlab.selection.effort import Effort, effort_named
from convnetlab.selection.policy import Policy
from convnetlab.selection.scoring import Scored
from convnetlab.selection.search import ModelSearch
from convnetlab.tasks.label_noise import LabelNoise
from convnetlab.tasks.predictions import find_rows
from convnetlab.training.context import RunContext
from convnetlab.training.probes.features import frozen_features
from convnetlab.utils.device import Hardware
from convnetlab.utils.progress import ProgressCallback, track
from convnetlab.utils.terminal import show_bars

logger = logging.getLogger(__name__)

_MOST_TO_LEARN_FROM = 6000  # the other images are only predicted, so the cost stays linear
_MOST_AT_FULL_SIZE = 3000
_PREDICTED_AT_ONCE = 2048
_IMAGES_FOR_SHORTCUTS = 2000


def check(
    data: DataSource | Splits,
    *,
    effort: str = "quick",
    seed: int = 0,
    device: str = "auto",
    progress: ProgressCallback = show_bars,
    **reading: Any,
) -> Audit:
    """Find unreadable files, copies, leaks, odd pictures, shortcuts and likely wrong labels.

    `effort` is that of the search for a model to test the labels, and
    `reading` takes the options of `load_data`.
    """
    context = RunContext(seed, Hardware.choose(device), progress=progress)
    options, level = ReadOptions(**reading), effort_named(effort)
    paths: dict[str, str] = {}
    if isinstance(data, Splits):
        splits = load_for_training(data, options, progress)
    else:
        splits, listing = load_unchecked(data, options, progress)
        if isinstance(listing.images, list):
            paths = {e.name: str(p) for e, p in zip(listing.examples, listing.images, strict=True)}

    whole = splits.pool + splits.test
    judge = _find_judge(whole, splits, level, context)
    noise = LabelNoise.fit(judge.held_out) if judge else LabelNoise()
    scores = _test_labels(whole, judge, noise, context)
    names = [paths.get(name, name) for _, images in splits.items() for name in images.names]
    findings, thumbnails = find_faults(
        splits, scores, noise, names, odd_rows=_odd_rows(whole, judge, context)
    )
    skipped = {paths.get(name, name): reason for name, reason in splits.skipped.items()}
    unreadable = tuple(
        paths.get(name, name)
        for name, reason in splits.skipped.items()
        if splits is data or name in paths or reason.startswith("there is no such file")
    )
    shortcuts = tuple(one._asdict() for one in _shortcuts(whole, paths))
    findings = findings.model_copy(
        update={"skipped": skipped, "unreadable": unreadable, "shortcuts": shortcuts}
    )
    about = f"{judge.name}, which agrees with {1 - judge.error:.1%} of them" if judge else "none"
    return Audit(splits.name, len(names), findings, thumbnails, about, splits.grouping)


def _find_judge(
    whole: ImageSet, data: Splits, effort: Effort, context: RunContext
) -> Scored | None:
    """Search for a model that is cross-validated on the images, or on enough of them."""
    none = whole.take(slice(0))
    learned = whole.take(stable_subset(whole, _MOST_TO_LEARN_FROM))
    subset, judge = replace(data, train=learned, val=none, test=none), None
    if (assign_folds(learned, 3, context.seed) >= 0).any():
        full_size = len(whole) <= _MOST_AT_FULL_SIZE
        head = {} if full_size else {"head": "softmax"}
        policy = Policy(ModelSearch(subset, context), effort, balance=0, folds=5, **head)
        judge = policy.best_judge(full_size=full_size)
    if judge is None:
        logger.warning("The labels were not tested: no model could be fitted to these images.")
    return judge


def _test_labels(
    whole: ImageSet, judge: Scored | None, noise: LabelNoise, context: RunContext
) -> HeldOutScores:
    """Score every image by a model that was not trained on it."""
    rows = stable_subset(whole, _MOST_TO_LEARN_FROM)
    if judge is None:
        nothing = whole.predicted(torch.empty(0, len(whole.classes)), slice(0))
        return HeldOutScores.of(rows[:0], nothing, noise)
    held_rows = rows[find_rows(judge.held_out.ids, judge.data.train.ids)]
    parts = [HeldOutScores.of(held_rows, judge.held_out, noise)]
    others = (~torch.isin(torch.arange(len(whole)), rows)).nonzero()[:, 0]
    with track(context.progress, "Testing labels", len(others)) as advance:
        for chunk in others.split(_PREDICTED_AT_ONCE) if len(others) else ():
            predictions = judge.result.predict(whole.take(chunk), context)
            parts.append(HeldOutScores.of(chunk, predictions, noise))
            advance(len(chunk))
    return HeldOutScores.joined(parts)


def _odd_rows(whole: ImageSet, judge: Scored | None, context: RunContext) -> dict[str, list[int]]:
    """Find dark and blurred pictures and, if the judge has a backbone, foreign ones."""
    dark, blurred = find_dark_and_blurred(whole)
    found = {"dark": dark, "blurred": blurred}
    if judge and (probe := (judge.result.members or [judge.result])[0]).feature_view:
        width = find_transfer_net(probe.model).views[LAST]
        foreign = find_foreign(frozen_features(probe.model, whole, context)[:, -width:], whole)
        found["foreign"] = foreign[~torch.isin(foreign, torch.cat([dark, blurred]))]
    return {kind: rows.tolist() for kind, rows in found.items()}


def _shortcuts(whole: ImageSet, paths: Mapping[str, str]) -> Iterator[Shortcut]:
    sample = whole.take(stable_subset(whole, _IMAGES_FOR_SHORTCUTS, least_per_class=1))
    sizes = [read_header(Path(paths[name]))[0] for name in sample.names] if paths else None
    return find_shortcuts(sample, torch.tensor(sizes).float() if sizes else None)
