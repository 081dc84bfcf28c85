import copy
import pickle

import pytest
import torch
from matplotlib.figure import Figure

import convnetlab as cnl
from convnetlab.reports.advice import advise


def test_a_runs_figures_show_its_numbers(stored_run):
    run = cnl.open_run(stored_run)
    figures = run.figures()
    assert {"accuracy", "reliability", "confusion", "saliency"} <= figures.keys()
    assert all(isinstance(figure, Figure) for figure in figures.values())
    held_out = figures["accuracy"].axes[0].lines[1].get_ydata()
    assert list(held_out) == [row["val_accuracy"] for row in run.history]
    assert (
        sum(int(text.get_text()) for text in figures["confusion"].axes[0].texts)
        == run.metrics["count"]
    )


def test_names_stay_text_in_a_notebook(stripes, tiny):
    images, labels = stripes(10)
    labels = ["<b>$\\frac$</b>" if label == "down" else label for label in labels]
    run = cnl.fit((images, labels), **tiny)
    plan = {"base": tiny, "variants": {"<b>$\\frac$</b>": {}, "b": {}}}
    pixels = torch.tensor(images[:2]).movedim(3, 1)
    results = [
        run,
        cnl.study(plan, (images, labels), seeds=2),
        cnl.explain(run.model, pixels, "<b>$\\frac$</b>"),
        cnl.attack(run.model, pixels),
        cnl.fool(run.model, "across", steps=2),
    ]
    for html in (result._repr_html_() for result in results):
        assert "<img" in html
        assert "<b>$" not in html


@pytest.mark.parametrize(
    "change", [lambda m: m * 1, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_maps_are_used_like_any_tensor(stored_run, data, change):
    maps = cnl.explain(cnl.load(stored_run), data.test.images[:2])
    assert type(change(maps)) is torch.Tensor
    assert torch.equal(change(maps), maps)


def test_the_advice_names_the_weak_class_and_its_rival(stripes):
    images, labels = stripes(150, noise=20)
    images[1::6] = stripes(75, noise=20, seed=1)[0][2::3]  # half of `down` looks plain
    run = cnl.fit((images, labels), model="lenet", epochs=8)
    [piece] = [piece for piece in advise(run) if piece.title.startswith("Add images")]
    assert piece.title.endswith("down")
    assert piece.reason.endswith("takes it for plain.")
