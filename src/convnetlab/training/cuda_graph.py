"""A training step as a CUDA graph: one launch in the place of hundreds.

A small net's kernels take less time to run than Python takes to launch them.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from convnetlab.models.backbones.base import TransferNet
from convnetlab.models.nets.custom import CustomNet
from convnetlab.utils.device import side_stream
from convnetlab.utils.pixels import Size

Update = Callable[..., Tensor]
"""From an image size, rows of the training set and any numbers, to the loss."""


def is_built_in(net: nn.Module) -> bool:
    """Say whether the net is all our own code. Other code may do what a graph cannot replay."""
    return not any(isinstance(layer, CustomNet | TransferNet) for layer in net.modules())


@dataclass
class _Recording:
    inputs: list[Tensor]
    loss: Tensor
    graph: torch.cuda.CUDAGraph | None = None


class CudaGraphStep:
    """A training step that is replayed from a CUDA graph, one for each shape of batch.

    A shape runs eagerly once, is recorded the second time, and is then replayed. The update gets
    its numbers as tensors. It must not read any on the host.
    """

    def __init__(
        self,
        update: Update,
        optimiser: torch.optim.Optimizer,
        generators: Sequence[torch.Generator],
    ) -> None:
        self._update, self._optimiser = update, optimiser
        self._generators = [g for g in generators if g.device.type == "cuda"]
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._last_step = torch.cuda.Event()

    def __call__(self, size: Size, rows: Tensor, *numbers: float) -> Tensor:
        with torch.cuda.device(rows.device):
            loss = self._run(size, rows, numbers)
            # Staying only one step ahead of the device keeps clocks and progress bars true.
            self._last_step.synchronize()
            self._last_step.record()
        return loss

    def _run(self, size: Size, rows: Tensor, numbers: Sequence[float]) -> Tensor:
        key = size, len(rows)
        if key not in self._recordings:
            inputs = [rows.clone(), *(torch.full((), n, device=rows.device) for n in numbers)]
            self._recordings[key] = _Recording(inputs, self._update(size, *inputs))
            return self._recordings[key].loss
        recording = self._recordings[key]
        recording.inputs[0].copy_(rows)
        for tensor, number in zip(recording.inputs[1:], numbers, strict=True):
            tensor.fill_(number)
        recording.graph = recording.graph or self._record(size, recording)
        recording.graph.replay()
        return recording.loss

    def _record(self, size: Size, recording: _Recording) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.14":  # later versions find the generators by themselves
            for generator in self._generators:
                graph.register_generator_state(generator)
        if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():
            torch.cuda.empty_cache()  # a graph has memory of its own, and can free no other
        self._set_capturable(capturable=True)
        with side_stream() as stream:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                recording.loss.copy_(self._update(size, *recording.inputs))
            finally:
                graph.capture_end()
        # Starting to record resets the generators on that stream, which must precede a replay.
        torch.cuda.current_stream().wait_stream(stream)
        self._set_capturable(capturable=False)
        return graph

    def _set_capturable(self, *, capturable: bool) -> None:
        """Set the flag that AdamW needs to be recorded, and warns about when it runs eagerly."""
        for group in self._optimiser.param_groups:
            group["capturable"] = capturable
