"""Time convnetlab beside its peers, and print a table. See docs/benchmarks.md."""

import argparse
import os
from pathlib import Path

import torch

from benchmarks import (
    attacks,
    augmentation,
    choices,
    commands,
    models,
    other_sets,
    reading,
    saliency,
    scale,
)
from benchmarks.measure import peak_teraflops
from convnetlab.cli import keep_freed_memory

GROUPS = {
    "commands": commands.quick_rows,
    "photos": commands.photo_rows,
    "fine-tuning": commands.fine_tuning_rows,
    "few-images": other_sets.few_image_rows,
    "other-sets": other_sets.rows,
    "choices": choices.rows,
    "many-images": scale.small_rows,
    "large-photos": scale.photo_rows,
    "cifar": commands.cifar_rows,
    "augmentation": augmentation.rows,
    "training": models.training_rows,
    "prediction": models.prediction_rows,
    "reading": reading.rows,
    "saliency": saliency.rows,
    "pgd": attacks.speed_rows,
    "strength": attacks.strength_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="holds the data sets that the docs name")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    arguments = parser.parse_args()
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    keep_freed_memory()  # as the command line does; the peers in this process gain from it too

    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, peak "
        f"{peak_teraflops(torch.bfloat16):.2f} TFLOP/s in bf16 and "
        f"{peak_teraflops(torch.float32):.2f} in fp32\n"
    )
    print("| task | convnetlab | peers | speed-up | target |\n|---|---|---|---|---|")
    for group in arguments.only:
        for row in GROUPS[group](arguments.data.resolve()):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
