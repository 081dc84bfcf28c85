"""Removal of test images that a model has seen, in any form or through a source run."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.models.backbones.earlier_run import RunBackbone
from convnetlab.runs.run import RunResults, open_results, open_run
from convnetlab.training.context import RunContext, SourceModel
from convnetlab.training.recipe import Recipe
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import resize

logger = logging.getLogger(__name__)


def without_leaks(data: Splits) -> Splits:
    """Drop the test images that share a group with the others, unless that leaves none."""
    if grouping := data.grouping:
        logger.info(grouping)
    leaks = data.leaks()
    if leaks.all():
        logger.warning("Every test image shares a picture or a group with the training images.")
    elif leaks.any():
        logger.warning(
            f"{int(leaks.sum()):,} of the test images share a picture or a group with the "
            "training images, so they are left out."
        )
        return replace(data, test=data.test.take(~leaks))
    return data


def without_seen_by_sources(data: Splits, recipes: Iterable[Recipe]) -> Splits:
    """Drop the test images that the recipes' source runs have seen, and mark the others."""
    for folder in _source_folders(recipes):
        source, pool = open_results(folder), data.pool
        is_known = _known_to(source, data.test, data)
        if is_known.all():
            raise InputError(
                f"The run {folder} has learned from all of the test images. Use the --split-seed "
                "that it was fitted with, or test on other images."
            )
        if is_known.any():
            logger.warning(
                f"The run {folder} has seen {int(is_known.sum()):,} of the {len(data.test):,} test "
                "images, so they are left out."
            )
        learned = pool.ids[
            _known_to(source, pool, data) & ~torch.isin(pool.ids, _untrained_ids(source))
        ]
        known_ids = torch.cat([data.known_ids, learned])
        data = replace(data, test=data.test.take(~is_known), known_ids=known_ids)
    return data


def with_sources(context: RunContext, recipes: Iterable[Recipe]) -> RunContext:
    """Open the runs that the recipes build on, and add their models to the context."""
    runs = {folder: open_run(folder) for folder in _source_folders(recipes)}
    sources = {folder: SourceModel(run.record.spec(), run.model) for folder, run in runs.items()}
    return replace(context, sources=sources)


def _source_folders(recipes: Iterable[Recipe]) -> list[str]:
    nets = (recipe.net for recipe in recipes)
    return list(dict.fromkeys(net.folder for net in nets if isinstance(net, RunBackbone)))


def _known_to(source: RunResults, images: ImageSet, data: Splits) -> Tensor:
    """Mark the images that a source run has seen."""
    image_format, evidence = source.record.image_format, source.evidence
    is_known = evidence.seen.recognises(images, image_format.channels)
    if source.knows_images_by_name() and image_format != data.format:
        # Pixels' hashes hold at one size only. Arrays can be brought to it, and files have names.
        parts = (resize(part, image_format.size) for part in chunks(images.images))
        resized = images.like(collect(parts, len(images)), images.labels)
        split = source.record.data.split
        files = {_folder_and_name(name) for name in split["train"] + split["val"] if "." in name}
        is_known |= evidence.seen.holds(resized, image_format.channels)
        is_known |= torch.tensor([_folder_and_name(name) in files for name in images.names])
    return is_known


def _folder_and_name(name: str) -> tuple[str, ...]:
    """Return a file's folder and name, which stay when the data is moved into a split's folder."""
    return tuple(name.split("/")[-2:])


def _untrained_ids(source: RunResults) -> Tensor:
    """Return the ids of the held-out images that had no effect on the source's features."""
    record, recipe = source.record, source.recipe
    left_val_out = sum(record.data.train_class_counts) <= record.data.counts["train"]
    is_clean = recipe and not record.source and (not recipe.training or left_val_out)
    return source.evidence.held_out.ids[: None if is_clean else 0]
