"""`export`: a model as a file for use without PyTorch, checked in that file's own runtime."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from convnetlab.models.exporters import EXPORTERS, Exporter
from convnetlab.models.modules import copy_of
from convnetlab.models.pretrained import is_pretrained_name
from convnetlab.runs.run import Run, open_run
from convnetlab.utils.errors import ConvnetlabError, InputError, TooLargeError
from convnetlab.utils.files import StrPath, as_path, check_writable, is_path, write_files
from convnetlab.utils.pixels import as_float
from convnetlab.utils.seeding import stream
from convnetlab.workflows.load import Model, as_classifier

_TOLERANCE = 2e-3
_IMAGES_COMPARED = 7


class Export(NamedTuple):
    """The result of `export`: the file, its input and outputs, and how well it agrees."""

    path: Path
    shape: tuple[int, int, int]
    """Of one input image."""
    classes: tuple[str, ...]
    difference: float
    """The largest between the runtime's probabilities and the model's."""


def export(model: Model, out: StrPath, *, overwrite: bool = False) -> Export:
    """Write a model from pixels in [0, 1] to logits, in the format that the suffix of `out` names.

    Nothing is written unless the file gives the model's probabilities: on a run's sample of test
    images, or else on noise.
    """
    path = as_path(out)
    exporter = _exporter_for(path, overwrite=overwrite)
    source = open_run(model) if is_path(model) and not is_pretrained_name(model) else model
    classifier = as_classifier(source, "cpu")
    size = sum(tensor.nbytes for tensor in (*classifier.parameters(), *classifier.buffers()))
    if size > exporter.max_bytes:
        raise TooLargeError(
            f"This model has {size / 1e9:.1f} GB of weights, and one {exporter.name} file holds "
            f"{exporter.max_bytes / 1e9:g} GB. Export a smaller model, or each member of an "
            "ensemble by itself."
        )
    classifier = copy_of(classifier, frozen=True).cpu()
    shape = classifier.format.channels, *classifier.input_size
    if isinstance(source, Run):
        samples = source.evidence.samples
    else:
        samples = torch.rand(_IMAGES_COMPARED, *shape, generator=stream(0, "export"))
    pixels = as_float(samples[torch.arange(_IMAGES_COMPARED) % len(samples)]).contiguous()

    content = exporter.convert(classifier, pixels[:2])
    batches = pixels.split([1, len(pixels) - 1])  # neither is of the size that was traced
    found, wanted = map(
        classifier.task.activate, (torch.cat(exporter.run(content, batches)), classifier(pixels))
    )
    difference = (found - wanted).abs().max().item()
    if not difference <= _TOLERANCE:
        raise ConvnetlabError(
            f"The export's probabilities are off by {difference:.2g}, so it was not written."
        )
    write_files({path: content})
    return Export(path, shape, classifier.classes, difference)


def _exporter_for(path: Path, *, overwrite: bool) -> Exporter:
    exporter = EXPORTERS.get(path.suffix.lower())
    if exporter is None or path.is_dir():
        raise InputError(f"Give --out an {' or '.join(EXPORTERS)} file, not {path}.")
    if not all(map(find_spec, exporter.packages)):
        raise InputError(f"Export needs more packages: pip install {' '.join(exporter.packages)}")
    check_writable(path.parent)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another --out, or add --overwrite.")
    return exporter
