"""Running a model on many images: in batches, in the fastest precision, on an optimised copy."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from convnetlab.data.chunked import gather_chunks
from convnetlab.models.inference import optimised_copy
from convnetlab.models.modules import copy_of, evaluating
from convnetlab.tasks.base import Task
from convnetlab.utils.device import Hardware, repeatable
from convnetlab.utils.pixels import Size, as_float
from convnetlab.utils.progress import ProgressCallback, track
from convnetlab.utils.seeding import stream

_MIN_BATCHES_TO_OPTIMISE = 8


@dataclass(frozen=True)
class Predictor:
    """A wrapper that runs a module in batches, in evaluation mode. See `Classifier.predictor`."""

    module: nn.Module
    task: Task
    hardware: Hardware
    input_shape: tuple[int, int, int]
    working_size: Size
    """The largest size of the images inside the module, which decides how many fit a batch."""
    progress: ProgressCallback = None

    @property
    def batch_size(self) -> int:
        return self.hardware.batch_size(self.working_size)

    def predict(self, images: Tensor) -> Tensor:
        """Compute the outputs, such as probabilities, for images that are uint8 or in [0, 1]."""
        return self.task.activate(self.logits(images))

    def logits(self, images: Tensor, cached: Mapping[nn.Module, Tensor] | None = None) -> Tensor:
        """Compute the logits, on the CPU.

        `cached` holds the outputs of some layers for these images. Those layers are not run.
        """
        if not len(images):
            return torch.empty(0, len(self.task.classes))
        fast = self
        if cached:
            stand_ins = {layer: _CachedOutputs(outputs) for layer, outputs in cached.items()}
            fast = replace(self, module=copy_of(self.module, frozen=True, replacing=stand_ins))
        if len(images) >= _MIN_BATCHES_TO_OPTIMISE * self.batch_size:
            fast = fast.optimised()
        return self._recheck_in_fp32(fast.predict_batches(images), images)

    @torch.no_grad()
    @repeatable()
    def predict_batches(self, images: Tensor) -> Tensor:
        """Call the module on each batch, and join what it returns on the CPU."""
        stand_ins = [layer for layer in self.module.modules() if isinstance(layer, _CachedOutputs)]
        results = []
        with (
            evaluating(self.module),
            self.hardware.autocast(),
            track(self.progress, "Predicting", len(images)) as advance,
        ):
            for start in range(0, len(images), self.batch_size):
                batch = images[start : start + self.batch_size].to(self.hardware.device)
                for layer in stand_ins:
                    layer.first_row = start
                results.append(self.module(as_float(batch).float()).float())
                advance(len(batch))
        return torch.cat(results).cpu()

    @torch.no_grad()
    @repeatable()
    def optimised(self) -> "Predictor":
        """Return a predictor on a frozen copy of the module, which is faster for many images."""
        example = torch.rand(1, *self.input_shape, generator=stream(0, "example"))
        example = example.to(self.hardware.device)
        with evaluating(self.module):
            fast = optimised_copy(self.module, example, self.module(example), self.hardware)
        return replace(self, module=copy_of(self.module, frozen=True) if fast is None else fast)

    def seconds_per_image(self, images: Tensor) -> float:
        """Time one batch of these images."""
        batch, started = images[: self.batch_size], time.perf_counter()
        self.predict_batches(batch)
        return (time.perf_counter() - started) / len(batch)

    def _recheck_in_fp32(self, logits: Tensor, images: Tensor) -> Tensor:
        """Run close calls again in fp32, so that an answer does not hang on the precision."""
        if self.hardware.bf16 and len(rows := self.task.close_calls(logits).nonzero()[:, 0]):
            exact = replace(self, hardware=replace(self.hardware, bf16=False), progress=None)
            logits[rows] = torch.cat(
                [exact.predict_batches(c) for c in gather_chunks(images, rows)]
            )
        return logits


class _CachedOutputs(nn.Module):
    """A stand-in for a layer whose outputs are cached, so that the rest runs unchanged."""

    def __init__(self, outputs: Tensor) -> None:
        super().__init__()
        self.outputs, self.first_row = outputs, 0

    def forward(self, inputs: Tensor) -> Tensor:
        return self.outputs[self.first_row : self.first_row + len(inputs)].to(inputs)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # the outputs may be larger than memory
