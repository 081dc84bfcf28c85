"""What the page of a study shows."""

from typing import Any

import tomli_w
from matplotlib.ticker import MaxNLocator

from convnetlab.reports import figures
from convnetlab.reports.encoding import figure_url, filter_urls
from convnetlab.studies.results import Study, Summary
from convnetlab.studies.stopping import no_difference

_MOST_DRAWN = 40


def content(study: Study) -> dict[str, Any]:
    """Gather what the page shows."""
    summary, drawn = study.summary, study.variants[:_MOST_DRAWN]
    ends = [end for variant in study.variants for end in variant.interval or ()]
    ticks = list(MaxNLocator(5).tick_values(min([0, *ends]), max([1e-3, *ends])))
    accuracies = [
        value for v in drawn for row in v.history for key, value in row.items() if "accuracy" in key
    ]
    limits = max(0, min(accuracies, default=0) - 0.02), 1.02
    settings = [variant.settings for variant in study.variants if variant.settings]
    varying = {
        key for one in settings for key in one if any(o.get(key) != one[key] for o in settings)
    }
    return {
        "summary": summary,
        "ticks": ticks,
        "place": lambda effect: f"{100 * (effect - ticks[0]) / (ticks[-1] - ticks[0]):.2f}%",
        "curves": {
            v.name: figure_url(figures.small_curve(v.history, limits)) for v in drawn if v.history
        },
        "strengths": {
            v.name: figure_url(figures.strength_curve(v.sweep)) for v in drawn if v.sweep
        },
        "verdicts": _verdict_headings(summary),
        "recipe": summary.recipe,
        "members_curve": summary.by_members
        and figure_url(figures.members_curve(summary.by_members)),
        "filters": {v.name: urls for v in drawn if (urls := filter_urls(v.filters))},
        "varying": varying,
        "toml": tomli_w.dumps,
    }


def _verdict_headings(summary: Summary) -> dict[str, str]:
    none = no_difference(summary.within or 0)
    return {
        "helps": "Helps",
        "hurts": "Hurts",
        none: f"{none.capitalize()} points",
        "no clear effect": "No clear effect",
        "diverged": "Diverged",
        "refused": "Too large to train",
        "no baseline": "Finished, but the baseline did not",
    }
