"""Ensembles: the mean of the members' probabilities."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import comb

import torch
from torch import Tensor

from convnetlab.classifier import Classifier, Committee
from convnetlab.errors import InputError
from convnetlab.metrics import score_with_leaks
from convnetlab.pixels import as_bytes, as_float, resize, size_of, with_channels
from convnetlab.run import Evidence, Record, Run, library_versions
from convnetlab.seeding import stream
from convnetlab.thumbnails import rows_to_picture

_SUBSETS = 100
_COSTS_THAT_ADD = ("training_seconds", "parameters", "neurons", "multiply_adds")


def combine(runs: Sequence[Run], *, select: bool = False) -> Run:
    """One run from several. It needs no data, since each run holds its predictions."""
    _check_alike(runs)
    notes: tuple[str, ...] = ()
    if select:
        chosen = _select(runs)
        numbers = ", ".join(str(position + 1) for position in chosen)
        notes = (f"Of {len(runs)} runs, the validation images favoured numbers {numbers}.",)
        runs = [runs[position] for position in chosen]
    lead = max(runs, key=lambda run: (run.model.input_size, run.model.format.channels))
    classes, image_format, labels = lead.model.classes, lead.model.format, lead.evidence.test_labels
    members = Committee(copy.deepcopy(run.model).cpu() for run in runs)
    probabilities = torch.stack([run.evidence.test_probabilities for run in runs])
    evidence = _pool_evidence(runs, lead, probabilities.mean(0))

    leaked = evidence.leaked()
    metrics = score_with_leaks(probabilities.mean(0), labels, classes, leaked)
    metrics["members"] = [
        {"name": run.path.name if run.path else run.model_name, "accuracy": run.metrics["accuracy"]}
        for run in runs
    ]
    metrics["by_members"] = accuracy_by_members(probabilities, labels)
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
    return Run(record, evidence, Classifier(members, classes, image_format).eval())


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
    labels = runs[0].evidence.val_labels
    if not (len(labels) and _share(runs, "val")):
        raise InputError(
            "Selection needs validation images that no member trained on, and these runs share "
            "none. Fit them with the same --split-seed, or leave out --select."
        )
    return select_greedily(torch.stack([run.evidence.val_probabilities for run in runs]), labels)


def _check_alike(runs: Sequence[Run]) -> None:
    if len(runs) < 2:
        raise InputError("An ensemble needs two runs or more.")
    formats = {(run.model.format.resize, run.model.format.value_range) for run in runs}
    if len({run.model.classes for run in runs}) > 1:
        raise InputError("The runs have different classes. Fit them on the same data.")
    if not _share(runs, "test"):
        raise InputError(
            "The runs have different test images, so one may have trained on another's. "
            "Fit them on the same data with the same --split-seed."
        )
    if len(formats) > 1:
        raise InputError("The runs read images differently. Fit them with the same --resize.")


def _share(runs: Sequence[Run], split: str) -> bool:
    """Whether the runs have the same images in a split: by name, and by pixels where comparable."""
    labels = {tuple(getattr(run.evidence, f"{split}_labels").tolist()) for run in runs}
    names = {run.record.data.split[split] for run in runs}
    pixels = {
        (run.model.format, tuple(getattr(run.evidence, f"{split}_fingerprints").tolist()))
        for run in runs
    }
    return len(labels) == len(names) == 1 and len(pixels) == len({run.model.format for run in runs})


def _pool_evidence(runs: Sequence[Run], lead: Run, probabilities: Tensor) -> Evidence:
    own = lead.evidence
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
    shared_val = _share(runs, "val")
    val = torch.stack([run.evidence.val_probabilities for run in (runs if shared_val else [lead])])
    kept = slice(None if shared_val else 0)
    seen = [run.evidence.train_fingerprints for run in runs]
    seen += [] if shared_val else [run.evidence.val_fingerprints for run in runs]
    return replace(
        own,
        val_probabilities=val.mean(0)[kept],
        val_labels=own.val_labels[kept],
        val_fingerprints=own.val_fingerprints[kept],
        test_probabilities=probabilities,
        train_fingerprints=torch.cat(seen).unique(),
        pictured_rows=torch.tensor(rows, dtype=torch.int64),
        pictures=torch.cat([own.pictures[:0], *map(as_bytes, alike)]),
    )
