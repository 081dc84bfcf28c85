"""Self-contained HTML pages, drawn from stored results alone."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from convnetlab.reports import run_page, study_page
from convnetlab.run import Results
from convnetlab.studies.results import Study, in_levels, in_points


def page(subject: Results | Study) -> str:
    templates = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "percent": _percent,
        "number": _number,
        "points": in_points,
        "levels": in_levels,
    }
    if isinstance(subject, Study):
        return templates.get_template("study.html").render(study_page.content(subject))
    return templates.get_template("run.html").render(run_page.content(subject))


def _percent(share: float | None, decimals: int = 1) -> str:
    return "–" if share is None else f"{share:.{decimals}%}"


def _number(value: float | None, decimals: int = 0) -> str:
    return "–" if value is None else f"{value:,.{decimals}f}"
