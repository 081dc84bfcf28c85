"""Executors for a study's runs that send the data to each worker once."""

import logging
import multiprocessing
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from convnetlab.data.image_set import Splits
from convnetlab.studies.trial import Job, Trial
from convnetlab.training.context import RunContext
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError

logger = logging.getLogger(__name__)

Work = Callable[[Job, Splits, RunContext], Trial]

_SECONDS_TO_CONNECT = 10
_this_worker: dict[str, Any] = {}


@contextmanager
def on_cluster(address: str, device: str) -> Iterator[Executor]:
    """A Dask scheduler's workers. It runs a lost worker's tasks again on the others."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A cluster needs one more package: pip install distributed") from None
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Is `dask scheduler` running?"
        ) from error
    with client:
        if not client.nthreads():
            logger.info(f"Waiting for a worker to join {address}.")
            client.wait_for_workers(1)
        yield _Cluster(client, device)


@contextmanager
def on_devices(devices: Sequence[str]) -> Iterator[Executor | None]:
    """A process for each device. With fewer than two, this process does the work."""
    if len(devices) < 2:
        yield None
        return
    with _Processes(devices) as executor:
        yield executor


def all_gpus(device: str) -> list[str]:
    count = torch.cuda.device_count() if device in {"auto", "cuda"} else 0
    return [f"cuda:{index}" for index in range(count)]


class _Cluster(Executor):
    def __init__(self, client: Any, device: str) -> None:
        self._client, self._device, self._data = client, device, None
        self._executor = client.get_executor(pure=False)

    def submit(self, work: Any, /, *arguments: Any, **_: Any) -> Future[Any]:
        job, data, context = arguments
        if self._data is None:
            self._data = self._share(data)
        return self._executor.submit(_on_device, work, job, self._data, context, self._device)

    def _share(self, data: Splits) -> Any:
        """Send the data to every worker, as the result of a task.

        Dask drops the copies on idle workers. It can run a task again when the last copy is lost,
        whereas scattered data would be gone.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            shared = self._client.submit(pickle.loads, pickle.dumps(data), pure=False)
        self._client.replicate(shared)  # or the runs would queue for the one worker that has it
        return shared


class _Processes(Executor):
    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices
        self._pool: ProcessPoolExecutor | None = None

    def submit(self, work: Any, /, *arguments: Any, **_: Any) -> Future[Any]:
        job, data, context = arguments
        if self._pool is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._free = context.SimpleQueue()
            for device in self._devices:
                self._free.put(device)
            threads = max(1, torch.get_num_threads() // len(self._devices))
            start = self._free, pickle.dumps(data), threads
            self._pool = ProcessPoolExecutor(len(self._devices), context, _settle_in, start)
        return self._pool.submit(_in_this_worker, work, job, context)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool:
            self._pool.shutdown(wait, cancel_futures=True)


def _settle_in(free_devices: Any, data: bytes, threads: int) -> None:
    torch.set_num_threads(threads)
    _this_worker.update(device=free_devices.get(), data=pickle.loads(data))


def _in_this_worker(work: Work, job: Job, context: RunContext) -> Trial:
    return _on_device(work, job, _this_worker["data"], context, _this_worker["device"])


def _on_device(work: Work, job: Job, data: Splits, context: RunContext, device: str) -> Trial:
    """The worker's hardware may differ from that of the machine that asks."""
    return work(job, data, replace(context, hardware=Hardware.choose(device)))
