"""How many changed labels lead the suspects of `check`, and of cleanlab on the same features."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import convnetlab as cnl
from convnetlab.models.backbones.base import ALL, LAST, find_transfer_net
from convnetlab.models.backbones.catalogue import backbones
from convnetlab.selection.candidates import probe, size_for
from convnetlab.training.context import RunContext
from convnetlab.training.fit_model import build_model
from convnetlab.training.probes.features import frozen_features
from convnetlab.utils.device import Hardware

SHARE_CHANGED = 0.05


def measure(folder: Path, effort: str, seeds: int) -> None:
    data = cnl.load_data(folder)
    whole, none = data.pool + data.test, data.test.take(slice(0))
    data = replace(data, train=whole, val=none, test=none)
    clean = cnl.check(data, effort=effort).findings
    likely = sum(suspect.is_likely_wrong for suspect in clean.suspect_labels)
    print(f"{folder.name} as it is: {clean.wrong_labels} wrong, {likely} named as likely")

    count, views = round(SHARE_CHANGED * len(whole)), _features(data)
    for seed in range(seeds):
        generator, labels = torch.Generator().manual_seed(seed), whole.labels.clone()
        rows = torch.randperm(len(whole), generator=generator)[:count]
        labels[rows] += torch.randint(1, len(whole.classes), (count,), generator=generator)
        labels %= len(whole.classes)
        noisy = whole.like(whole.images, labels, whole.names).with_ids(**whole.id_columns())
        found = cnl.check(replace(data, train=noisy), effort=effort).findings
        changed = {whole.names[row] for row in rows.tolist()}
        ours = sum(suspect.path in changed for suspect in found.suspect_labels[:count])
        theirs = max(np.isin(_cleanlab(view, labels.numpy())[:count], rows).sum() for view in views)
        print(f"  of {count} changed: check {ours}, cleanlab {theirs}; {found.wrong_labels} wrong")


def _features(data: cnl.Splits) -> list[np.ndarray]:
    """The judge's pooled features: of its last layer, and of all. cleanlab gets the better."""
    backbone, context = backbones("first")[0], RunContext(0, Hardware.choose())
    _, model = build_model(probe(backbone, size_for(backbone, data), data).recipe, data, context)
    features, widths = frozen_features(model, data.train, context), find_transfer_net(model).views
    return [features[:, -widths[view] :].float().numpy() for view in (LAST, ALL)]


def _cleanlab(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rank the rows, the likeliest wrong first."""
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=300))
    probabilities = cross_val_predict(model, features, labels, method="predict_proba")
    return get_label_quality_scores(labels, probabilities).argsort()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.wrong_labels", description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--effort", default="quick")
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    with cnl.quiet():
        for folder in arguments.folders:
            measure(folder, arguments.effort, arguments.seeds)
