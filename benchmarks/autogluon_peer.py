"""AutoGluon's usual way to a classifier, on a folder with train/ and test/."""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor


def table(folder: Path) -> pd.DataFrame:
    files = sorted(folder.glob("*/*"))
    return pd.DataFrame({"image": map(str, files), "label": [path.parent.name for path in files]})


if __name__ == "__main__":
    root, preset = Path(sys.argv[1]).resolve(), sys.argv[2]
    with tempfile.TemporaryDirectory() as folder:
        predictor = MultiModalPredictor(label="label", presets=preset, path=folder, verbosity=0)
        # On a CPU, loader processes only compete with the training.
        settings = {"env.num_workers": 0, "env.num_workers_inference": 0}
        predictor.fit(table(root / "train"), hyperparameters=settings)
        print("\n" + json.dumps(predictor.evaluate(table(root / "test"), metrics=["accuracy"])))
