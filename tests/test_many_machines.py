"""Real processes, on the loopback interface only."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from distributed import Client

import convnetlab as cnl
from convnetlab.studies import workers
from convnetlab.utils.device import Hardware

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
# Rank 0 notes how many threads it has whenever it decodes files or takes an optimiser's step.
COUNTING_THREADS = """
import os, torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_pre_hook
from convnetlab.cli import main

def note(work):
    if os.environ["RANK"] == "0":
        with open(f"{work}.txt", "a") as file:
            print(torch.get_num_threads(), file=file)

Image.open = lambda *a, read=Image.open, **k: note("decoding") or read(*a, **k)
register_optimizer_step_pre_hook(lambda *_: note("training"))
main()
"""
FROM_PYTHON = """
import os, sys, convnetlab as cnl

rank, said = int(os.environ["RANK"]), []
for source, seed in (("missing", 0), (sys.argv[1], rank), (sys.argv[1], 0), (sys.argv[1], 1)):
    try:
        run = cnl.fit(source, model="mlp", steps=3, seed=seed, runs_folder="runs", report=False)
        said.append(f"{run.path.name} {run.model.net[1][1].weight.sum().item()}")
    except cnl.InputError as error:
        said.append(str(error))
open(f"{rank}.txt", "w").write("\\n".join(said))
"""
STUCK = """
import pathlib, threading
from convnetlab.studies import workers

workers._on_device = lambda *_: pathlib.Path("stuck").touch() or threading.Event().wait()
"""
PLAN = {"base": {"model": "lenet", "steps": 60}, "grid": {"dropout": [0, 0.3]}}


@pytest.fixture
def one_thread(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def on_two_ranks(*arguments):
    launch = [sys.executable, "-c", TORCHRUN, "--nproc-per-node=2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    return subprocess.check_output([*launch, *arguments], env=environment)


def address_of(unused):
    unused.bind((LOOPBACK, 0))
    return f"tcp://{LOOPBACK}:{unused.getsockname()[1]}"


def results(study):
    return [(variant.accuracies, variant.interval, variant.history) for variant in study.variants]


@pytest.mark.usefixtures("one_thread")
def test_a_study_on_a_cluster_survives_a_lost_worker(hard_data, cluster):
    address, start_worker = cluster
    victim, _ = start_worker(), start_worker()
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


@pytest.mark.usefixtures("one_thread")
def test_a_study_survives_the_loss_of_every_worker_that_has_the_data(hard_data, cluster):
    address, start_worker = cluster
    Path("stuck.py").write_text(STUCK)
    busy = start_worker("--nthreads", "4", "--preload", "stuck.py")  # it takes every run
    with ThreadPoolExecutor() as pool, Client(address, timeout=60, set_as_default=False) as client:
        study = pool.submit(cnl.study, PLAN, hard_data, seeds=2, cluster=address)
        while not (study.done() or Path("stuck").exists()):
            time.sleep(0.01)
        start_worker()
        client.wait_for_workers(2, timeout=120)
        busy.kill()
        found = study.result(timeout=300)
    assert results(found) == results(cnl.study(PLAN, hard_data, seeds=2))


def test_a_cluster_that_does_not_answer_is_named(hard_data, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as deaf, pytest.raises(cnl.InputError, match="Cannot reach a Dask"):
        cnl.study(PLAN, hard_data, cluster=address_of(deaf))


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
    output = on_two_ranks("-m", "convnetlab", *fit)
    assert [Path(json.loads(output)["path"])] == list(Path("runs").iterdir())
    together, alone = (
        cnl.load(run).state_dict() for run in ("runs/photos", cli(*fit).json["path"])
    )
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=1e-3)


def test_rank_0_uses_the_idle_cores_until_all_ranks_train(photos, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    Path("counting.py").write_text(COUNTING_THREADS)
    on_two_ranks("counting.py", "fit", str(photos), "--model=mlp", "--set=steps=2", "--no-report")
    decoding, training = (
        set(Path(f"{w}.txt").read_text().split()) for w in ("decoding", "training")
    )
    assert min(map(int, decoding)) >= 2
    assert training == {"1"}


def test_from_python_every_rank_gets_the_same_runs_and_errors(photos):
    Path("script.py").write_text(FROM_PYTHON)
    on_two_ranks("script.py", str(photos))
    said, other = (Path(f"{rank}.txt").read_text().splitlines() for rank in (0, 1))
    assert said == other
    assert "There is no file or folder missing" in said[0]
    assert "the same arguments" in said[1]
    assert (
        [line.split()[0] for line in said[2:]]
        == sorted(p.name for p in Path("runs").iterdir())
        == ["photos", "photos-2"]
    )


@pytest.mark.parametrize(("seconds", "workers_wanted"), [([1, 2], 0), ([5, 9], 3), ([5, 900], 0)])
def test_only_many_short_runs_get_a_process_for_each_core(
    data, seconds, workers_wanted, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(workers, "free_host_bytes", lambda: 7 * 10**9)
    assert (
        workers.worker_devices(Hardware.choose("cpu"), data, seconds, 4) == ["cpu"] * workers_wanted
    )
