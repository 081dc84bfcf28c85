"""Ensembles: the calibrated mean of the members' probabilities."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import comb
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.caveats import headline
from convnetlab.classifier import Classifier
from convnetlab.data.seen import Seen
from convnetlab.errors import InputError
from convnetlab.evidence import Evidence
from convnetlab.learn import calibrated_ensemble, ensemble_probabilities
from convnetlab.metrics import score_with_leaks
from convnetlab.pixels import as_bytes, as_float, resize, size_of, with_channels
from convnetlab.run import Record, Run, library_versions
from convnetlab.seeding import stream
from convnetlab.thumbnails import rows_to_picture

_SUBSETS = 100
_COSTS_THAT_ADD = ("training_seconds", "parameters", "neurons", "multiply_adds")


class _HeldOut(NamedTuple):
    probabilities: list[Tensor]
    """Of each run."""
    labels: Tensor
    ids: Tensor
    groups: Tensor


def combine(runs: Sequence[Run], *, select: bool = False) -> Run:
    """One run from several. It needs no data, since each run holds its predictions."""
    _check_alike(runs)
    notes: tuple[str, ...] = ()
    if select:
        chosen = _select(runs)
        numbers = ", ".join(str(position + 1) for position in chosen)
        notes = (f"Of {len(runs)} runs, the held-out images favoured numbers {numbers}.",)
        runs = [runs[position] for position in chosen]
    lead = max(runs, key=lambda run: (run.model.input_size, run.model.format.channels))
    classes, image_format, labels = lead.model.classes, lead.model.format, lead.evidence.test_labels
    shared = _shared_held_out(runs)
    model = calibrated_ensemble(
        [copy.deepcopy(run.model).cpu() for run in runs],
        image_format,
        shared.probabilities,
        shared.labels,
    )
    if not len(shared.labels):
        notes += ("The runs share no held-out images, so confidence is not calibrated.",)
    probabilities = torch.stack([run.evidence.test_probabilities for run in runs])
    evidence = _pool_evidence(runs, lead, model, shared)

    metrics = score_with_leaks(
        evidence.test_probabilities, labels, classes, evidence.test_groups, evidence.test_leaks
    )
    metrics["members"] = [
        {
            "name": run.path.name if run.path else run.model_name,
            "accuracy": headline(run.metrics)["accuracy"],
        }
        for run in runs
    ]
    is_new = ~evidence.test_leaks | evidence.test_leaks.all()
    metrics["by_members"] = accuracy_by_members(probabilities[:, is_new], labels[is_new])
    cost = {key: sum(run.record.cost[key] for run in runs) for key in _COSTS_THAT_ADD}
    cost["passes"] = min(run.record.cost["passes"] for run in runs) // len(runs)
    record = Record(
        classes=classes,
        image_format=image_format,
        size=image_format.size,
        members=tuple(run.record.blueprint() for run in runs),
        seed=None,
        versions=library_versions(),
        notes=notes,
        metrics=metrics,
        cost=cost,
        history=[],
        findings=lead.record.findings,
        data=lead.record.data,
    )
    return Run(record, evidence, model)


def accuracy_by_members(probabilities: Tensor, labels: Tensor) -> list[dict[str, float]]:
    """For each size, the mean, least and greatest accuracy over subsets of the members.

    Where there are more than 100 subsets of a size, 100 random ones stand for them.
    """
    count, generator, curve = len(probabilities), stream(0, "ensemble subsets"), []
    for size in range(1, count + 1):
        if comb(count, size) <= _SUBSETS:
            subsets = torch.tensor(list(combinations(range(count), size)))
        else:
            subsets = torch.rand(_SUBSETS, count, generator=generator).argsort(1)[:, :size]
        right = [int((probabilities[rows].sum(0).argmax(1) == labels).sum()) for rows in subsets]
        scores = {"accuracy": sum(right) / len(right), "low": min(right), "high": max(right)}
        curve.append({"members": size} | {key: n / len(labels) for key, n in scores.items()})
    return curve


def select_greedily(probabilities: Tensor, labels: Tensor) -> list[int]:
    """Add the member that lowers the loss most, for as long as one does (Caruana et al. 2004)."""
    of_truth = probabilities[:, torch.arange(len(labels)), labels].double().clamp_min(1e-12)
    chosen: list[int] = []
    best = torch.inf
    while others := [member for member in range(len(of_truth)) if member not in chosen]:
        loss, member = min((-of_truth[[*chosen, m]].mean(0).log().mean().item(), m) for m in others)
        if loss >= best:
            break
        best = loss
        chosen.append(member)
    return sorted(chosen)


def _select(runs: Sequence[Run]) -> list[int]:
    shared = _shared_held_out(runs)
    if not len(shared.labels):
        raise InputError(
            "Selection needs validation images that no member trained on, and these runs share "
            "none. Fit them with the same --split-seed, or leave out --select."
        )
    return select_greedily(torch.stack(shared.probabilities), shared.labels)


def _shared_held_out(runs: Sequence[Run]) -> _HeldOut:
    """The images that every run held out, with one label."""
    places = [
        {
            key: row
            for row, key in enumerate(
                zip(e.held_out_ids.tolist(), e.held_out_labels.tolist(), strict=True)
            )
        }
        for e in (run.evidence for run in runs)
    ]
    keys = [key for key in places[0] if all(key in own for own in places)]
    rows = [torch.tensor([own[key] for key in keys], dtype=torch.int64) for own in places]
    first = runs[0].evidence
    return _HeldOut(
        [run.evidence.held_out_probabilities[own] for run, own in zip(runs, rows, strict=True)],
        *(c[rows[0]] for c in (first.held_out_labels, first.held_out_ids, first.held_out_groups)),
    )


def _check_alike(runs: Sequence[Run]) -> None:
    if len(runs) < 2:
        raise InputError("An ensemble needs two runs or more.")
    formats = {
        (run.model.format.resize, run.model.format.value_range, run.model.format.background)
        for run in runs
    }
    if len({run.model.classes for run in runs}) > 1:
        raise InputError("The runs have different classes. Fit them on the same data.")
    if not _share_test_images(runs):
        raise InputError(
            "The runs have different test images, so one may have trained on another's. "
            "Fit them on the same data with the same --split-seed."
        )
    if len(formats) > 1:
        raise InputError("The runs read images differently. Fit them with the same --resize.")


def _share_test_images(runs: Sequence[Run]) -> bool:
    """Compare them by name and label, and by content as far as the runs' formats allow."""
    labels = {tuple(run.evidence.test_labels.tolist()) for run in runs}
    names = {run.record.data.split["test"] for run in runs}
    contents: dict[object, set[tuple[int, ...]]] = {}
    for run in runs:
        is_by_name = run.knows_images_by_name()  # its groups are then hashes of decoded pixels
        hashes = run.evidence.test_groups if is_by_name else run.evidence.test_ids
        contents.setdefault(is_by_name and run.model.format, set()).add(tuple(hashes.tolist()))
    return all(len(found) == 1 for found in (labels, names, *contents.values()))


def _pool_evidence(runs: Sequence[Run], lead: Run, model: Classifier, shared: _HeldOut) -> Evidence:
    own = lead.evidence
    probabilities = ensemble_probabilities(model, [run.evidence.test_probabilities for run in runs])
    pictures = {
        row: picture
        for run in (*runs, lead)
        for row, picture in zip(
            run.evidence.pictured_rows.tolist(), run.evidence.pictures, strict=True
        )
    }
    wanted = rows_to_picture(probabilities, own.test_labels).tolist()
    rows = [row for row in wanted if row in pictures]
    alike = (
        with_channels(
            resize(as_float(pictures[row][None]), size_of(own.pictures)), own.pictures.shape[1]
        )
        for row in rows
    )
    return replace(
        own,
        held_out_probabilities=ensemble_probabilities(model, shared.probabilities),
        held_out_labels=shared.labels,
        held_out_ids=shared.ids,
        held_out_groups=shared.groups,
        test_probabilities=probabilities,
        test_leaks=torch.stack([run.evidence.test_leaks for run in runs]).any(0),
        **Seen.union(run.evidence.seen() for run in runs).tensors(),
        pictured_rows=torch.tensor(rows, dtype=torch.int64),
        pictures=torch.cat([own.pictures[:0], *map(as_bytes, alike)]),
    )
