"""Time convnetlab beside its peers, and print a table. See docs/benchmarks.md."""

import argparse
import os
from pathlib import Path

import torch

from benchmarks import (
    attacks,
    augmentation,
    cifar,
    commands,
    every_command,
    metrics,
    models,
    other_sets,
    reading,
    saliency,
    scale,
    splits,
)
from benchmarks.measure import best_precision, peak_teraflops

GROUPS = {
    "commands": commands.quick_rows,
    "every-command": every_command.rows,
    "photos": commands.photo_rows,
    "fine-tuning": commands.fine_tuning_rows,
    "few-images": other_sets.few_image_rows,
    "other-sets": other_sets.rows,
    "coverage": splits.coverage_rows,
    "copies": splits.copy_rows,
    "many-images": scale.small_rows,
    "large-photos": scale.photo_rows,
    "cifar10-90": cifar.to_90_rows,
    "cifar10-94": cifar.to_94_rows,
    "augmentation": augmentation.rows,
    "training": models.training_rows,
    "prediction": models.prediction_rows,
    "metrics": metrics.rows,
    "reading": reading.rows,
    "saliency": saliency.rows,
    "pgd": attacks.speed_rows,
    "strength": attacks.strength_rows,
    "gpu-cifar10": cifar.gpu_rows,
    "gpu-commands": commands.gpu_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="holds the data sets that the docs name")
    parser.add_argument(
        "--only", nargs="+", choices=GROUPS, default=[g for g in GROUPS if not g.startswith("gpu")]
    )
    arguments = parser.parse_args()
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

    peaks = (f"{peak_teraflops(t):.2f} in {t}" for t in {best_precision(), torch.float32})
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"The CPU's peak in TFLOP/s: {', '.join(sorted(peaks))}\n")
    print("| task | convnetlab | peers | speed-up | target |\n|---|---|---|---|---|")
    for group in arguments.only:
        for row in GROUPS[group](arguments.data.resolve()):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
