"""Sentences that help to read a study: on its baseline, and on verdicts that may surprise."""

from collections.abc import Iterator
from statistics import stdev

from convnetlab.data.image_set import Splits
from convnetlab.studies.effects import Effect
from convnetlab.studies.results import Variant
from convnetlab.studies.stopping import OPEN, cost_of_settling, no_difference

_CLEAR_GAP = 0.05
_FITS_ITS_IMAGES = 0.9


def describe_baseline(baseline: Variant, data: Splits) -> list[str]:
    """Say whether the baseline learns at all, and whether it overfits."""
    if baseline.accuracy is None or baseline.train_accuracy is None:
        return []
    train, test = baseline.train_accuracy, baseline.accuracy
    facts = f"it gets {train:.1%} of its training images right, and {test:.1%} of the test images"
    if (
        test < data.test.class_counts().max() / len(data.test) + _CLEAR_GAP
        and train < _FITS_ITS_IMAGES
    ):
        return [f"The baseline hardly learns: {facts}. Mend that before you believe a verdict."]
    if train - test >= _CLEAR_GAP:
        return [f"The baseline overfits: {facts}."]
    if train < _FITS_ITS_IMAGES:
        return [
            f"The baseline underfits: {facts}. "
            "A larger net or a longer run may help, and a regulariser will not."
        ]
    return [f"The baseline hardly overfits: {facts}. That leaves little for a regulariser to gain."]


def with_remarks(
    variant: Variant, baseline: Variant, effect: Effect | None, within: float
) -> Variant:
    """Add to a variant's note what may explain its verdict, or what would settle it."""
    if effect is None:
        return variant
    remarks = [variant.note, *_reasons(variant, baseline)]
    if variant.verdict == OPEN:
        remarks.append(cost_of_settling(effect, within, variant.training_seconds or 0))
    elif variant.verdict == no_difference(within) and abs(effect.mean) > effect.margin:
        remarks.append(f"The {'gain' if effect.mean > 0 else 'loss'} is real, but small.")
    return variant.model_copy(update={"note": " ".join(filter(None, remarks))})


def _reasons(variant: Variant, baseline: Variant) -> Iterator[str]:
    if sweep := variant.sweep:
        tried = ", ".join(map(str, sweep.strengths))
        yield f"Of {sweep.setting} = {tried}, validation chose {sweep.chosen}."
    if variant.verdict == "hurts":
        mirrors = (key for key in ("flip", "flip_vertical") if variant.settings.get(key))
        if any(not baseline.settings.get(key) for key in mirrors):
            yield "A mirror image may be no fair example here, as with digits, text and signs."
        fit, usual = variant.train_accuracy, baseline.train_accuracy
        if fit is not None and usual is not None and fit < usual - _CLEAR_GAP:
            yield (
                f"It fits even its training images worse ({fit:.0%} against {usual:.0%}), so it "
                "may be too constrained, or need another learning rate or a longer run."
            )
    runs, usual_runs = variant.accuracies, baseline.accuracies
    if min(len(runs), len(usual_runs)) > 2 and stdev(runs) > max(0.02, 3 * stdev(usual_runs)):
        yield f"It trains unreliably: its runs range from {min(runs):.0%} to {max(runs):.0%}."
