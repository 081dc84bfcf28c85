"""`fit`, from the start of the process to its end."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Finished, Row, best_precision, command, peak_teraflops, process

MOBILENET = "MobileNetV3", "mobilenetv3_large_100.ra_in1k"
DINO = "DINOv2-small", "vit_small_patch14_dinov2.lvd142m"
REFERENCE_PEAK = 1.09  # TFLOP/s in bf16 of the machine for which the targets in seconds are set


def quick_rows(data: Path) -> Iterator[Row]:
    elapsed = min(command("--help").seconds for _ in range(5))
    yield Row("`--help`", f"{elapsed:.2f} s", "", "", "0.3 s")
    yield _against_the_clock("`fit digits`", "digits", accuracy=0.98, limit=20)
    yield _against_the_clock("`fit svhn/`", data / "svhn", accuracy=0.955, limit=60)


def photo_rows(data: Path) -> Iterator[Row]:
    yield against_fastai("`fit flowers/`", data / "flowers", MOBILENET, "a third of the errors, 3×")


def fine_tuning_rows(data: Path) -> Iterator[Row]:
    yield against_fastai("`fit flowers/`", data / "flowers", DINO, "as accurate, 10×")


def gpu_rows(data: Path) -> Iterator[Row]:
    for model in (MOBILENET, DINO):
        yield against_fastai("`fit flowers/`", data / "flowers", model, "2×", "cuda")
    yield Row("`fit svhn/`", scored(fit(data / "svhn", device="cuda")), "", "", "")
    study = command("study", "regularisers", data / "svhn", "--device", "cuda", "--json")
    runs = sum(len(variant["accuracies"]) for variant in study.result["variants"])
    yield Row("`study regularisers svhn/`", f"{runs} runs in {study}", "", "", "")


def against_fastai(
    task: str, folder: Path, model: tuple[str, str], target: str, device: str = "cpu"
) -> Row:
    ours = fit(folder, device=device)
    theirs = process(Path(__file__).with_name("fastai_peer.py"), folder, model[1], device)
    peer = f"fastai `fine_tune(4)`, {model[0]}: {scored(theirs)}"
    return Row(task, scored(ours), peer, f"{theirs.seconds / ours.seconds:.1f}×", target)


def fit(*arguments: object, device: str = "cpu") -> Finished:
    return command("fit", *arguments, "--device", device, "--json")


def scored(run: Finished) -> str:
    return f"{run.result['accuracy']:.1%} in {run}"


def _against_the_clock(task: str, data: object, accuracy: float, limit: float) -> Row:
    before, ours = peak_teraflops(best_precision()), fit(data)
    peak = (before + peak_teraflops(best_precision())) / 2
    target = f"{accuracy:.1%} in {limit * REFERENCE_PEAK / peak:.0f} s at a peak of {peak:.2f}"
    return Row(task, scored(ours), "", "", target)
