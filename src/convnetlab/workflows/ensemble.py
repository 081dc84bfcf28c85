"""`ensemble`: one run from several. It needs no data, since each run holds its predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from convnetlab.data.seen import Seen
from convnetlab.models.modules import copy_of
from convnetlab.runs.folder import check_destination
from convnetlab.runs.record import Record, library_versions
from convnetlab.runs.run import Run, open_run
from convnetlab.runs.thumbnails import choose_thumbnail_rows
from convnetlab.tasks.caveats import headline
from convnetlab.tasks.predictions import Predictions, on_shared_images
from convnetlab.training.ensemble import (
    accuracy_by_members,
    combine_predictions,
    fit_ensemble,
    select_greedily,
)
from convnetlab.training.result import FitResult
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath, as_path
from convnetlab.utils.pixels import as_bytes, as_float, resize, size_of, with_channels
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.terminal import show_bars
from convnetlab.workflows.report import add_report

_COSTS_THAT_ADD = ("training_seconds", "parameters", "neurons", "multiply_adds")


def ensemble(
    runs: Iterable[Run | StrPath],
    *,
    select: bool = False,
    out: StrPath | None = None,
    overwrite: bool = False,
    report: bool = True,
    progress: ProgressCallback = show_bars,
) -> Run:
    """Make a run that averages the probabilities of `runs`, or with `select` of the best subset."""
    if out is not None:
        check_destination(as_path(out), overwrite=overwrite)
    members, notes = [run if isinstance(run, Run) else open_run(run) for run in runs], []
    _check_compatible(members)
    if select:
        chosen = _select(members)
        numbers = ", ".join(str(position + 1) for position in chosen)
        notes.append(f"Of {len(members)} runs, the held-out images favoured numbers {numbers}.")
        members = [members[position] for position in chosen]
    run = _combine(members, notes)
    if out is not None:
        run.save(out, overwrite=overwrite)
        if report:
            add_report(run, Hardware.choose(), progress)
    return run


def _combine(runs: Sequence[Run], notes: Sequence[str]) -> Run:
    largest = max(runs, key=lambda run: (run.model.input_size, run.model.format.channels))
    result = fit_ensemble([_as_fit_result(run) for run in runs], largest.model.format)
    if not len(result.held_out):
        notes = [*notes, "The runs share no held-out images, so confidence is not calibrated."]

    tests = [replace(largest.evidence.test, outputs=run.evidence.test.outputs) for run in runs]
    test = combine_predictions(result.model, tests)
    thumbnail_rows, thumbnails = _pool_thumbnails(runs, largest, test)
    evidence = replace(
        largest.evidence,
        held_out=result.held_out,
        test=test,
        test_leaks=torch.stack([run.evidence.test_leaks for run in runs]).any(0),
        seen=Seen.union(run.evidence.seen for run in runs),
        thumbnail_rows=thumbnail_rows,
        thumbnails=thumbnails,
    )

    metrics, is_fair = test.metrics(evidence.test_leaks), evidence.is_fair_test
    metrics["members"] = [
        {
            "name": run.path.name if run.path else run.model_name,
            "accuracy": headline(run.metrics)["accuracy"],
        }
        for run in runs
    ]
    outputs = torch.stack([own.outputs[is_fair] for own in tests])
    metrics["by_members"] = accuracy_by_members(test.task, outputs, test.labels[is_fair])
    cost = {key: sum(run.record.cost[key] for run in runs) for key in _COSTS_THAT_ADD}
    record = Record(
        **dict(result.spec),
        seed=None,
        versions=library_versions(),
        notes=tuple(notes),
        metrics=metrics,
        cost=cost | {"passes": result.passes // len(runs)},
        history=[],
        findings=largest.record.findings,
        data=largest.record.data,
    )
    return Run(record, evidence, result.model)


def _as_fit_result(run: Run) -> FitResult:
    record, model = run.record, copy_of(run.model).cpu()
    counts, held_out = torch.tensor(record.data.train_class_counts), run.evidence.held_out
    return FitResult(model, record.spec(), held_out, record.history, counts, record.cost["passes"])


def _select(runs: Sequence[Run]) -> list[int]:
    shared = on_shared_images([run.evidence.held_out for run in runs])
    if not len(shared[0]):
        raise InputError(
            "Selection needs validation images that no member trained on, and these runs share "
            "none. Fit them with the same --split-seed, or leave out --select."
        )
    return select_greedily(shared)


def _check_compatible(runs: Sequence[Run]) -> None:
    if len(runs) < 2:
        raise InputError("An ensemble needs two runs or more.")
    formats = {
        (run.model.format.resize, run.model.format.value_range, run.model.format.background)
        for run in runs
    }
    if len({run.model.task for run in runs}) > 1:
        raise InputError("The runs have different classes. Fit them on the same data.")
    if not _share_test_images(runs):
        raise InputError(
            "The runs have different test images, so one may have trained on another's. "
            "Fit them on the same data with the same --split-seed."
        )
    if len(formats) > 1:
        raise InputError("The runs read images differently. Fit them with the same --resize.")


def _share_test_images(runs: Sequence[Run]) -> bool:
    """Say whether the test sets agree in names and labels and, where comparable, in content."""
    labels = {tuple(run.evidence.test.labels.flatten().tolist()) for run in runs}
    names = {run.record.data.split["test"] for run in runs}
    contents: dict[object, set[tuple[int, ...]]] = {}
    for run in runs:
        is_by_name = run.knows_images_by_name()  # its groups are then hashes of decoded pixels
        hashes = run.evidence.test.groups if is_by_name else run.evidence.test.ids
        contents.setdefault(is_by_name and run.model.format, set()).add(tuple(hashes.tolist()))
    return all(len(found) == 1 for found in (labels, names, *contents.values()))


def _pool_thumbnails(runs: Sequence[Run], largest: Run, test: Predictions) -> tuple[Tensor, Tensor]:
    """Pick the ensemble's thumbnails from those of its members, in the format of `largest`."""
    like = largest.evidence.thumbnails
    available = {
        row: thumbnail
        for evidence in (run.evidence for run in (*runs, largest))
        for row, thumbnail in zip(
            evidence.thumbnail_rows.tolist(), evidence.thumbnails, strict=True
        )
    }
    rows = [row for row in choose_thumbnail_rows(test).tolist() if row in available]
    resized = (resize(as_float(available[row][None]), size_of(like)) for row in rows)
    alike = (as_bytes(with_channels(image, like.shape[1])) for image in resized)
    return torch.tensor(rows, dtype=torch.int64), torch.cat([like[:0], *alike])
