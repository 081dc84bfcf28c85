"""Real processes, on the loopback interface only."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from distributed import Client

import convnetlab as cnl
from convnetlab.studies import workers

LOOPBACK = "127.0.0.1"
# torchrun's own store would listen on every interface. It shares one that is open already.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run

server = socket.create_server(("127.0.0.1", 0))
host, port = server.getsockname()
store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=server.detach())
run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
"""
PLAN = {"base": {"model": "lenet", "steps": 60}, "grid": {"dropout": [0, 0.3]}}


@pytest.fixture
def one_thread(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def start():
    with ExitStack() as running:

        def start(*arguments):
            process = running.enter_context(subprocess.Popen([sys.executable, "-m", *arguments]))
            running.callback(process.kill)
            return process

        yield start


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return str(server.getsockname()[1])


def results(study):
    return [(variant.accuracies, variant.interval, variant.history) for variant in study.variants]


@pytest.mark.usefixtures("one_thread")
def test_a_study_on_a_cluster_survives_a_lost_worker(hard_data, start):
    port, private = free_port(), ("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0")
    address = f"tcp://{LOOPBACK}:{port}"
    start("dask", "scheduler", "--host", LOOPBACK, "--port", port, *private)
    options = "--host", LOOPBACK, "--nthreads", "1", "--no-nanny", *private
    victim, _ = (start("dask", "worker", address, *options) for _ in range(2))
    with Client(address, timeout=60, set_as_default=False) as client, ThreadPoolExecutor() as pool:
        client.wait_for_workers(2, timeout=60)
        study = pool.submit(cnl.study, PLAN, hard_data, seeds=4, cluster=address, out="study")
        while not (study.done() or list(Path("study").glob("*-trials/*.safetensors"))):
            time.sleep(0.01)
        assert all(client.processing().values()), study.result()  # both have work in hand
        victim.kill()
        found = study.result(timeout=120)
        assert len(client.nthreads()) == 1
    assert results(found) == results(cnl.study(PLAN, hard_data, seeds=4))


def test_a_cluster_that_does_not_answer_is_named(hard_data, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_TO_CONNECT", 0.2)
    with pytest.raises(cnl.InputError, match="Cannot reach a Dask scheduler"):
        cnl.study(PLAN, hard_data, cluster=f"tcp://{LOOPBACK}:{free_port()}")


@pytest.mark.usefixtures("one_thread")
def test_a_process_for_each_device(hard_data):
    with workers.on_devices(["cpu", "cpu"]) as executor:
        found = cnl.study(PLAN, hard_data, seeds=2, executor=executor)
    assert results(found) == results(cnl.study(PLAN, hard_data, seeds=2))


@pytest.mark.usefixtures("fp32", "one_thread")
def test_two_ranks_train_the_model_that_one_process_does(cli, photos):
    settings = "widths=8,8", "steps=8", "flip=true", "optimiser=sgd", "l2=0.01"
    settings += "hard_examples=2", "batch_size=13"
    fit = "fit", str(photos), "--model=fastnet", "--json", *(f"--set={s}" for s in settings)
    launch = [sys.executable, "-c", TORCHRUN, "--nproc-per-node=2", "-m", "convnetlab"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    output = subprocess.check_output([*launch, *fit], env=environment)
    assert [Path(json.loads(output)["path"])] == list(Path("runs").iterdir())
    together, alone = (
        cnl.load(run).state_dict() for run in ("runs/photos", cli(*fit).json["path"])
    )
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=1e-3)
