"""ONNX files, with the normalisation in the graph and the rest in its metadata."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.classifier import Classifier
from convnetlab.errors import ConvnetlabError, InputError, TooLargeError
from convnetlab.files import check_writable, write_files
from convnetlab.freezing import copy_of
from convnetlab.pixels import as_float
from convnetlab.seeding import stream

_TOLERANCE = 2e-3
_IMAGES_COMPARED = 7
_MOST_BYTES = 2 * 10**9  # protobuf holds 2 GiB, and the graph needs some of that


class Export(NamedTuple):
    path: Path
    shape: tuple[int, int, int]
    """Of one input image."""
    classes: tuple[str, ...]
    difference: float
    """The largest between onnxruntime's probabilities and the model's."""


def check_export(path: Path, *, overwrite: bool) -> None:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError(
            "Export needs three more packages: pip install onnx onnxscript onnxruntime"
        )
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"Give --out an .onnx file, not {path}.")
    check_writable(path.parent)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another --out, or add --overwrite.")


def export_onnx(model: Classifier, path: Path, samples: Tensor | None) -> Export:
    """Nothing is written unless onnxruntime agrees, on `samples` or else on noise."""
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size > _MOST_BYTES:
        raise TooLargeError(
            f"This model has {size / 1e9:.1f} GB of weights, and one ONNX file holds 2 GB. "
            "Export a smaller model, or each member of an ensemble by itself."
        )
    model, shape = copy_of(model, frozen=True).cpu(), (model.format.channels, *model.input_size)
    if samples is None:
        samples = torch.rand(_IMAGES_COMPARED, *shape, generator=stream(0, "export"))
    pixels = as_float(samples[torch.arange(_IMAGES_COMPARED) % len(samples)]).contiguous()
    content = _graph(model, pixels[:2])
    difference = _difference(content, model, pixels)
    if not difference <= _TOLERANCE:
        raise ConvnetlabError(
            f"The export's probabilities are off by {difference:.2g}, so it was not written."
        )
    write_files({path: content})
    return Export(path, shape, model.classes, difference)


def _graph(model: Classifier, example: Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (example,),
                input_names=["pixels"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConvnetlabError(f"PyTorch cannot express this model in ONNX: {cause}") from error
    assert program
    proto = program.model_proto
    for node in proto.graph.node:  # stack traces, with the paths of this machine
        del node.metadata_props[:]
    for key, value in {"classes": model.classes, **model.format.model_dump()}.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return proto.SerializeToString()


@torch.no_grad()
def _difference(content: bytes, model: Classifier, pixels: Tensor) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    batches = pixels.split([1, len(pixels) - 1])  # neither is of the size that was traced
    logits = [torch.from_numpy(session.run(None, {"pixels": b.numpy()})[0]) for b in batches]
    return (torch.cat(logits).softmax(1) - model(pixels).softmax(1)).abs().max().item()
