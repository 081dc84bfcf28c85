"""ONNX, with the normalisation in the graph and the rest in its metadata."""

import json
import logging
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from convnetlab.models.classifier import Classifier
from convnetlab.utils.errors import ConvnetlabError


def convert(model: Classifier, example: Tensor) -> bytes:
    """Trace the model on an example batch, and return the file's content."""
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


def run(content: bytes, batches: Sequence[Tensor]) -> list[Tensor]:
    """Compute each batch's logits with onnxruntime."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(session.run(None, {"pixels": b.numpy()})[0]) for b in batches]
