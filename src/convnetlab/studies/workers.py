"""Executors for a study's runs that send the data to each worker once."""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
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
from convnetlab.utils.device import Hardware, free_host_bytes
from convnetlab.utils.errors import InputError
from convnetlab.utils.memory import tune_memory

logger = logging.getLogger(__name__)

Work = Callable[[Job, Splits, RunContext], Trial]

_SECONDS_TO_CONNECT = 10
_SECONDS_WORTH_WORKERS, _SHORT_RUN = 20, 120  # workers start slowly, and keep no checkpoints
_BYTES_A_WORKER = 2 * 10**9
_this_worker: dict[str, Any] = {}


@contextmanager
def on_cluster(address: str, device: str) -> Iterator[Executor]:
    """Yield an executor on a Dask scheduler, which gives a lost worker's tasks to the others."""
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
    """Yield an executor with a process for each device, or None if there are fewer than two."""
    if len(devices) < 2:
        yield None
        return
    with _Processes(devices) as executor:
        yield executor


def worker_devices(
    hardware: Hardware, data: Splits, seconds: Sequence[float], seeds: int
) -> list[str]:
    """List a device for each worker process that saves time. `seconds` are each variant's.

    That is every GPU or, for short runs on a CPU, every core, since a small net fills only one.
    """
    if str(hardware.device) == "cuda":
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    is_worth_it = sum(seconds) * seeds > _SECONDS_WORTH_WORKERS and max(seconds) < _SHORT_RUN
    if hardware.device.type != "cpu" or not is_worth_it:
        return []
    each = _BYTES_A_WORKER + 3 * sum(images.images.nbytes for _, images in data.items())
    return ["cpu"] * min(torch.get_num_threads(), free_host_bytes() // each)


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
            spawning = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._free = spawning.SimpleQueue()
            for device in self._devices:
                self._free.put(device)
            threads = max(1, torch.get_num_threads() // len(self._devices))
            start = self._free, pickle.dumps(data), threads
            self._pool = ProcessPoolExecutor(len(self._devices), spawning, _start_worker, start)
        return self._pool.submit(_in_this_worker, work, job, context)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool:
            self._pool.shutdown(wait, cancel_futures=True)


def _start_worker(free_devices: Any, data: bytes, threads: int) -> None:
    """Prepare a worker process. It ends with its parent, even if that is killed."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback
    tune_memory()
    torch.set_num_threads(threads)
    _this_worker.update(device=free_devices.get(), data=pickle.loads(data))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _in_this_worker(work: Work, job: Job, context: RunContext) -> Trial:
    return _on_device(work, job, _this_worker["data"], context, _this_worker["device"])


def _on_device(work: Work, job: Job, data: Splits, context: RunContext, device: str) -> Trial:
    """Run a job on the worker's own hardware, which may differ from that of the caller."""
    return work(job, data, replace(context, hardware=Hardware.choose(device)))
