"""From data to a run: choose a recipe, learn, and score once on the test set."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from convnetlab import auto, progress
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.data.mapped import chosen_portions, gather
from convnetlab.device import Hardware
from convnetlab.findings import SUSPECTS_IN_A_RUN, Findings, Opinions, find
from convnetlab.learn import Learned
from convnetlab.metrics import score_with_leaks, worst_mistakes
from convnetlab.nets.base import Shape
from convnetlab.nets.cost import layer_costs
from convnetlab.run import DataRecord, Evidence, Record, Run, library_versions
from convnetlab.seeding import stream
from convnetlab.thumbnails import rows_to_picture, thumbnails

_SAMPLE_BYTES = 2**21
_MISTAKES_EXPLAINED = 4


def fit_run(given: Mapping[str, Any], data: Splits, conditions: Conditions) -> Run:
    sizes = ", ".join(f"{len(images):,} {split}" for split, images in data.items())
    progress.say(f"{data.name}: {len(data.classes)} classes; images: {sizes}")
    started = time.perf_counter()
    choice = auto.choose(given, data, conditions)
    learned, seconds = choice.learned, time.perf_counter() - started

    probabilities, cost = examine(learned, data.test)
    findings, shown = _findings(learned, data, probabilities)
    evidence = _evidence(learned, data, probabilities, shown)
    record = Record(
        **dict(learned.blueprint),
        seed=conditions.seed,
        versions=library_versions(),
        notes=choice.notes,
        tried=choice.tried,
        metrics=score_with_leaks(probabilities, data.test.labels, data.classes, evidence.leaked()),
        cost=cost | {"training_seconds": seconds},
        history=learned.history,
        findings=findings,
        data=DataRecord(
            name=data.name,
            counts={split: len(images) for split, images in data.items()},
            train_class_counts=learned.counts.tolist(),
            split={split: images.names for split, images in data.items()},
        ),
    )
    return Run(record, evidence, learned.model.cpu())


def examine(learned: Learned, test: ImageSet) -> tuple[Tensor, dict[str, Any]]:
    """The model's probabilities for the test images, and what it costs."""
    model, probabilities = learned.model, learned.probabilities(test)
    hardware = Hardware.on(model.temperature.device)
    batch, started = test.images[: hardware.batch_size(model.working_size)], time.perf_counter()
    model.sweep(model, batch)
    seconds = time.perf_counter() - started
    layers = layer_costs(model.net, Shape(model.format.channels, *model.framing.window))
    return probabilities, {
        "hardware": str(hardware),
        "training_images": int(learned.counts.sum()),
        "passes": learned.passes + len(test),
        "training_seconds": learned.seconds,
        "predictions_per_second": len(batch) / seconds,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "neurons": sum(layer.neurons for layer in layers),
        "multiply_adds": sum(layer.multiply_adds for layer in layers),
        "layers": [layer._asdict() for layer in layers],
    }


def _findings(learned: Learned, data: Splits, on_test: Tensor) -> tuple[Findings, list[ImageSet]]:
    rows, held_out = learned.held_out
    test_rows = torch.arange(len(data.test)) + len(data.pool)
    parts = [
        Opinions.of(rows, held_out, data.pool.labels[rows]),
        Opinions.of(test_rows, on_test, data.test.labels),
    ]
    return find(data, Opinions.joined(parts), data.pool.names + data.test.names, SUSPECTS_IN_A_RUN)


def _evidence(
    learned: Learned, data: Splits, probabilities: Tensor, shown: list[ImageSet]
) -> Evidence:
    test, seen = data.test, [data.train.fingerprints]
    seen.append(test.fingerprints[torch.isin(test.pictures, data.pool.pictures)])
    seen += [m.model.seen for m in (learned, *learned.members) if m.model.seen is not None]
    mistakes = worst_mistakes(probabilities, test.labels)[:_MISTAKES_EXPLAINED]
    sample_size = min(500, max(16, _SAMPLE_BYTES // test.images[0].numel()))
    sample = torch.randperm(len(test), generator=stream(0, "report sample"))[:sample_size]
    pictured = rows_to_picture(probabilities, test.labels)
    return Evidence(
        val_probabilities=learned.val_probabilities(data),
        val_labels=data.val.labels,
        val_fingerprints=data.val.fingerprints,
        test_probabilities=probabilities,
        test_labels=test.labels,
        test_fingerprints=test.fingerprints,
        train_fingerprints=torch.cat(seen),
        pictured_rows=pictured,
        pictures=thumbnails(chosen_portions(test.images, pictured), data.format, len(pictured)),
        finding_pictures=thumbnails([one.images for one in shown], data.format),
        sample_rows=sample,
        samples=gather(test.images, sample),
        mistake_rows=mistakes,
        mistakes=gather(test.images, mistakes),
    )
