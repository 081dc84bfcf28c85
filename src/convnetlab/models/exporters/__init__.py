"""The file formats that `export` writes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from convnetlab.models.classifier import Classifier
from convnetlab.models.exporters import onnx


class Exporter(NamedTuple):
    """One file format: how to write a model in it, and how to run the result."""

    name: str
    packages: tuple[str, ...]
    """What must be installed for it. Import these inside its functions."""
    max_bytes: float
    """The most bytes of weights that a file can hold."""
    convert: Callable[[Classifier, Tensor], bytes]
    """From a model and an example batch to the file's content."""
    run: Callable[[bytes, Sequence[Tensor]], list[Tensor]]
    """From that content and batches to their logits, in the format's own runtime."""


EXPORTERS = {
    # Protobuf holds 2 GiB, and the graph needs some of that.
    ".onnx": Exporter("ONNX", ("onnx", "onnxscript", "onnxruntime"), 2e9, onnx.convert, onnx.run),
}
"""By the suffix of the file."""
