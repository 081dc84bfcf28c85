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
from convnetlab.data.seen import Seen
from convnetlab.device import Hardware
from convnetlab.evidence import Evidence
from convnetlab.findings import SUSPECTS_IN_A_RUN, Findings, Opinions, find
from convnetlab.learn import Learned
from convnetlab.metrics import score_with_leaks, worst_mistakes
from convnetlab.nets.base import Shape
from convnetlab.nets.cost import layer_costs
from convnetlab.provenance import without_known
from convnetlab.run import DataRecord, Record, Run, library_versions
from convnetlab.seeding import stream
from convnetlab.thumbnails import rows_to_picture, thumbnails

_SAMPLE_BYTES, _FEWEST_SAMPLES = 2**21, 32
_MISTAKES_EXPLAINED = 4


def fit_run(given: Mapping[str, Any], data: Splits, conditions: Conditions) -> Run:
    sizes = ", ".join(f"{len(images):,} {split}" for split, images in data.items())
    progress.say(f"{data.name}: {len(data.classes)} classes; images: {sizes}")
    if grouping := data.grouping:
        progress.say(grouping)
    offered, data = data.test, without_known(data, auto.named_recipes(given))
    left_out = offered.take(~torch.isin(offered.ids, data.test.ids))
    started = time.perf_counter()
    choice = auto.choose(given, data, conditions)
    learned, seconds = choice.learned, time.perf_counter() - started

    probabilities, cost = examine(learned, data.test)
    findings, shown = _findings(learned, data)
    evidence = _evidence(learned, data, probabilities, shown, left_out)
    metrics = score_with_leaks(
        probabilities, data.test.labels, data.classes, evidence.test_groups, evidence.test_leaks
    )
    if len(left_out):
        metrics["left_out"] = len(left_out)
        metrics["leaks"]["count"] += len(left_out)
    record = Record(
        **dict(learned.blueprint),
        seed=conditions.seed,
        versions=library_versions(),
        notes=choice.notes,
        tried=choice.tried,
        metrics=metrics,
        cost=cost | {"training_seconds": seconds},
        history=learned.history,
        findings=findings,
        data=DataRecord(
            name=data.name,
            counts={split: len(images) for split, images in data.items()},
            train_class_counts=learned.counts.tolist(),
            split={split: images.names for split, images in data.items()},
            grouping=grouping,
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


def _findings(learned: Learned, data: Splits) -> tuple[Findings, list[ImageSet]]:
    """Test labels are not judged: mending those that the model disputes would flatter it."""
    rows, held_out = learned.held_out
    opinions = Opinions.of(rows, held_out, data.pool.labels[rows])
    return find(data, opinions, data.pool.names + data.test.names, SUSPECTS_IN_A_RUN)


def _evidence(
    learned: Learned, data: Splits, probabilities: Tensor, shown: list[ImageSet], left_out: ImageSet
) -> Evidence:
    pool, test, leaks, (rows, held_out) = data.pool, data.test, data.leaks(), learned.held_out
    leaked = Seen(torch.cat([test.ids[leaks], test.fingerprints[leaks]]))
    inherited = [
        Seen.of(left_out) if len(left_out) else None,
        *(m.model.seen for m in (learned, *learned.members)),
    ]
    seen = Seen.union([Seen.of(pool), leaked, *inherited])
    mistakes = worst_mistakes(probabilities, test.labels)[:_MISTAKES_EXPLAINED]
    sample_size = min(500, max(_FEWEST_SAMPLES, _SAMPLE_BYTES // test.images[0].numel()))
    sample = torch.randperm(len(test), generator=stream(0, "report sample"))[:sample_size]
    pictured = rows_to_picture(probabilities, test.labels)
    return Evidence(
        held_out_probabilities=held_out,
        held_out_labels=pool.labels[rows],
        held_out_ids=pool.ids[rows],
        held_out_groups=pool.group_ids[rows],
        test_probabilities=probabilities,
        test_labels=test.labels,
        test_ids=test.ids,
        test_groups=test.group_ids,
        test_leaks=leaks,
        **seen.tensors(),
        pictured_rows=pictured,
        pictures=thumbnails(chosen_portions(test.images, pictured), data.format, len(pictured)),
        finding_pictures=thumbnails([one.images for one in shown], data.format),
        sample_rows=sample,
        samples=gather(test.images, sample),
        mistake_rows=mistakes,
        mistakes=gather(test.images, mistakes),
    )
