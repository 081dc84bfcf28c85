"""From data to a run: choose a recipe, learn, and score once on the test set."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from convnetlab import auto, progress
from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.data.mapped import gather
from convnetlab.device import Hardware
from convnetlab.learn import Learned, learn
from convnetlab.metrics import score_with_leaks, worst_mistakes
from convnetlab.nets.base import Shape
from convnetlab.nets.cost import layer_costs
from convnetlab.nets.custom import UsersModel
from convnetlab.pixels import resize
from convnetlab.run import DataRecord, Evidence, Record, Run, library_versions
from convnetlab.seeding import stream

_PICTURES = 60
_PICTURE_SIDE = 112
_SAMPLE_BYTES = 2**21
_MISTAKES_EXPLAINED = 4


def fit_run(
    given: Mapping[str, Any], data: Splits, seed: int, hardware: Hardware, module: UsersModel | None
) -> Run:
    sizes = ", ".join(f"{len(images):,} {split}" for split, images in data.items())
    progress.say(f"{data.name}: {len(data.classes)} classes; images: {sizes}")
    choice = auto.choose(given, data, seed, hardware)
    for reason in choice.reasons:
        progress.say(reason)
    progress.say(f"Fitting {choice.recipe.model} on {hardware}")
    learned = learn(choice.recipe, data, seed, hardware, module)

    probabilities, cost = examine(learned, data.test, hardware)
    mistakes = worst_mistakes(probabilities, data.test.labels)[:_PICTURES]
    sample_size = min(500, max(16, _SAMPLE_BYTES // data.test.images[0].numel()))
    sample = torch.randperm(len(data.test), generator=stream(0, "report sample"))[:sample_size]
    evidence = Evidence(
        val_probabilities=learned.val_probabilities,
        val_labels=data.val.labels,
        val_fingerprints=data.val.fingerprints,
        test_probabilities=probabilities,
        test_labels=data.test.labels,
        test_fingerprints=data.test.fingerprints,
        train_fingerprints=data.train.fingerprints,
        pictured_rows=mistakes,
        pictures=_thumbnails(gather(data.test.images, mistakes)),
        sample_rows=sample,
        samples=gather(data.test.images, sample),
        mistake_rows=mistakes[:_MISTAKES_EXPLAINED],
        mistakes=gather(data.test.images, mistakes[:_MISTAKES_EXPLAINED]),
    )
    leaked = evidence.leaked()
    record = Record(
        **dict(learned.blueprint),
        seed=seed,
        versions=library_versions(),
        notes=choice.reasons + learned.notes,
        metrics=score_with_leaks(probabilities.argmax(1), data.test.labels, data.classes, leaked),
        cost=cost,
        history=learned.history,
        data=DataRecord(
            name=data.name,
            counts={split: len(images) for split, images in data.items()},
            train_class_counts=data.train.class_counts().tolist(),
            skipped=dict(data.skipped),
            split={split: images.names for split, images in data.items()},
        ),
    )
    return Run(record, evidence, learned.model.cpu())


def examine(learned: Learned, test: ImageSet, hardware: Hardware) -> tuple[Tensor, dict[str, Any]]:
    """The model's probabilities for the test images, and what it costs."""
    model, started = learned.model, time.perf_counter()
    probabilities = model.probabilities(test.images)
    seconds = time.perf_counter() - started
    layers = layer_costs(model.net, Shape(model.format.channels, *model.framing.window))
    return probabilities, {
        "hardware": str(hardware),
        "training_images": learned.images,
        "passes": learned.passes + len(test),
        "training_seconds": learned.seconds,
        "predictions_per_second": len(test) / seconds,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "neurons": sum(layer.neurons for layer in layers),
        "multiply_adds": sum(layer.multiply_adds for layer in layers),
        "layers": [layer._asdict() for layer in layers],
    }


def _thumbnails(images: Tensor) -> Tensor:
    shrink = min(1, _PICTURE_SIDE / max(images.shape[2:]))
    height, width = (max(1, round(side * shrink)) for side in images.shape[2:])
    if not len(images):
        return torch.empty(0, images.shape[1], height, width, dtype=torch.uint8)
    return resize(images, (height, width))
