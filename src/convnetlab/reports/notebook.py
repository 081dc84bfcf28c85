"""Results as Matplotlib figures, and as HTML for a notebook."""

import base64
from functools import singledispatch

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from convnetlab.attacks.fooling import Fooling
from convnetlab.attacks.runner import Attack
from convnetlab.reports import figures, galleries, image_plots, run_page
from convnetlab.reports.advice import advise
from convnetlab.reports.figures import BLUE, GREY, ORANGE, Plot
from convnetlab.reports.pages import render
from convnetlab.runs.audit import Audit
from convnetlab.runs.run import RunResults
from convnetlab.saliency.maps import Maps
from convnetlab.studies.results import Study, Variant
from convnetlab.tasks.metrics import confusions

_SHOWN = 16
_NAMED_CLASSES = 30
_IN_A_CELL = {"accuracy", "confusion", "effects", "curves", "members"}


def html_of(subject: object) -> str:
    """A short form: the text, and the main figures. `figures_of` has them all."""
    drawn = figures_of(subject)
    if isinstance(subject, RunResults | Study):
        drawn = {name: figure for name, figure in drawn.items() if name in _IN_A_CELL}
    return render(
        "cell.html",
        text="" if isinstance(subject, Maps) else repr(subject),
        advice=advise(subject) if isinstance(subject, RunResults) else [],
        pictures={
            k: base64.b64encode(figures.figure_png(f, 96)).decode() for k, f in drawn.items()
        },
    )


@singledispatch
def figures_of(subject: object) -> dict[str, Figure]:
    raise NotImplementedError


@figures_of.register
def _(run: RunResults) -> dict[str, Figure]:
    evidence, classes, found = run.evidence, run.record.classes, run.inspection
    answers, labels = evidence.test.answers, evidence.test.labels

    def titles(rows: torch.Tensor) -> list[str]:
        return [f"{classes[labels[r]][:18]}\n→ {classes[answers[r]][:16]}" for r in rows]

    drawn = figures.of_run(run) | {"confusion": _matrix(confusions(answers, labels), classes)}
    wrong = (~evidence.test.is_right)[evidence.thumbnail_rows].nonzero()[:_SHOWN, 0]
    if len(wrong):
        pictures, rows = list(evidence.thumbnails[wrong]), evidence.thumbnail_rows[wrong]
        drawn["mistakes"] = image_plots.contact_sheet(pictures, titles(rows))
    if found:
        overlays = list(map(image_plots.overlay, found.explained, found.maps))
        drawn["saliency"] = image_plots.contact_sheet(overlays, titles(found.explained_rows))
    if found and found.has_curve():
        drawn["robustness"] = run_page.robustness_curve(run, found)
    if found and len(found.original):
        example = found.original[0], found.adversarial[0], found.probabilities[:, 0]
        drawn["adversarial"] = image_plots.before_and_after(*example, classes)
    return drawn


@figures_of.register
def _(study: Study) -> dict[str, Figure]:
    finished = [variant for variant in study.variants if variant.interval]
    drawn = {"effects": _effects(finished), "curves": _curves(study.variants)}
    if study.summary.by_members:
        drawn["members"] = figures.members_curve(study.summary.by_members)
    for variant in study.variants[:_SHOWN]:
        if variant.sweep:
            drawn[f"strengths of {variant.name}"] = figures.strength_curve(variant.sweep)
        if banks := [torch.tensor(one) for one in variant.filters[:_SHOWN] if len(one) in {1, 3}]:
            shades = [0.5 + bank / (2 * bank.abs().max() + 1e-9) for bank in banks]
            sheet = image_plots.contact_sheet(shades, [""] * len(shades), columns=_SHOWN, side=0.6)
            drawn[f"filters of {variant.name}"] = sheet
    return drawn


@figures_of.register
def _(maps: Maps) -> dict[str, Figure]:
    images, count = maps.images[:8].cpu(), min(8, len(maps))
    overlays = list(map(image_plots.overlay, images, maps.cpu()))
    titles = [title[:18] for title in maps.titles[:count]] + [""] * count
    return {"saliency": image_plots.contact_sheet([*images, *overlays], titles, columns=count)}


@figures_of.register
def _(result: Attack) -> dict[str, Figure]:
    rows = galleries.fooled_rows(result)[:3]
    return {f"image {row}": galleries.attack_figure(result, row) for row in rows}


@figures_of.register
def _(result: Fooling) -> dict[str, Figure]:
    return {"fooling": galleries.fooling_figure(result)}


@figures_of.register
def _(audit: Audit) -> dict[str, Figure]:
    suspects = audit.findings.training_suspects()[:_SHOWN]  # theirs are the first of the pictures
    titles = [f"{suspect.label[:18]}\n→ {suspect.suggested[:16]}" for suspect in suspects]
    pictures = list(audit.thumbnails[: len(suspects)])
    return {"suspects": image_plots.contact_sheet(pictures, titles)} if suspects else {}


def _matrix(cells: dict[tuple[int, int], int], classes: tuple[str, ...]) -> Figure:
    figure, count = Plot((4.6, 4.2), layout="constrained"), len(classes)
    axes, matrix = figure.subplots(), torch.zeros(count, count)
    matrix[tuple(zip(*cells, strict=True))] = torch.tensor(list(cells.values())).float()
    shades = (matrix / matrix.sum(1, keepdim=True).clamp_min(1)).sqrt()
    axes.imshow(shades.numpy(), cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="answer", ylabel="true class")
    if count <= _NAMED_CLASSES:
        names = [name[:16] for name in classes]
        turn = 90 * (max(map(len, names)) > 2)
        axes.set_xticks(range(count), names, rotation=turn, fontsize=8, parse_math=False)
        axes.set_yticks(range(count), names, fontsize=8, parse_math=False)
    for (truth, answer), number in cells.items() if count <= _NAMED_CLASSES / 2 else ():
        colour = "white" if shades[truth, answer] > 0.6 else "black"
        axes.text(answer, truth, str(number), ha="center", va="center", color=colour, fontsize=8)
    return figure


def _effects(variants: list[Variant]) -> Figure:
    figure = Plot((5.2, 0.9 + 0.3 * len(variants)), layout="constrained")
    axes = figure.subplots()
    for place, variant in enumerate(variants):
        colour = {"helps": BLUE, "hurts": ORANGE}.get(variant.verdict, GREY)
        axes.hlines(place, *variant.interval or (), color=colour, alpha=0.45, linewidth=4)
        axes.plot(variant.effect or 0, place, "o", color=colour)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set_yticks(range(len(variants)), [v.name[:32] for v in variants], parse_math=False)
    axes.set(xlabel="change in accuracy, with its 95% interval", ylim=(len(variants) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _curves(variants: tuple[Variant, ...]) -> Figure:
    figure = Plot((5.2, 3.2), layout="constrained")
    axes, along = figure.subplots(), "step"
    for place, variant in enumerate(variants[:_SHOWN]):
        if rows := [row for row in variant.history if "val_accuracy" in row and along in row]:
            x, y = ([row[key] for row in rows] for key in (along, "val_accuracy"))
            colour, dashes = figures.COLOURS[place % 7], ("-", "--", ":")[place // 7]
            axes.plot(x, y, dashes, color=colour, label=variant.name[:24].replace("$", r"\$"))
    axes.set(xlabel="steps", ylabel="validation accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure
