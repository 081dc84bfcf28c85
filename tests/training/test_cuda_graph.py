from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from convnetlab.training import cuda_graph


@pytest.mark.parametrize(("version", "calls"), [("2.13.0", 1), ("2.14.0", 0), ("3.0.0", 0)])
def test_generators_are_registered_only_where_that_is_not_deprecated(version, calls, monkeypatch):
    cuda = mock.MagicMock(mem_get_info=lambda: (1, 1), memory_reserved=lambda: 0)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(cuda_graph, "side_stream", nullcontext)
    generator = SimpleNamespace(device=torch.device("cuda"))
    step = cuda_graph.CudaGraphStep(lambda *_: torch.zeros(()), mock.MagicMock(), [generator])
    for _ in range(2):
        step((8, 8), torch.arange(4))
    graph = cuda.CUDAGraph.return_value
    assert (graph.replay.call_count, graph.register_generator_state.call_count) == (1, calls)
