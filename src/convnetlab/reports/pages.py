"""Self-contained HTML pages, drawn from stored results alone."""

import base64
import hashlib
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined

from convnetlab.reports import data_page, run_page, study_page
from convnetlab.runs.audit import Audit
from convnetlab.runs.run import RunResults
from convnetlab.studies.results import Study, in_levels, in_points
from convnetlab.tasks.single_label import SingleLabel


def render_page(subject: RunResults | Study | Audit) -> str:
    if isinstance(subject, Study):
        return render("study.html", **study_page.content(subject))
    if isinstance(subject, Audit):
        content = data_page.content(subject.findings, subject.thumbnails)
        return render("check.html", audit=subject, **content)
    if subject.record.task != SingleLabel.name:
        return render("basic_run.html", **run_page.basic_content(subject))
    # The page lets only this script run, so no name in it could ever become code.
    script = (resources.files("convnetlab.reports") / "templates" / "explorer.js").read_text(
        "utf-8"
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return render("run.html", script=script, script_digest=digest, **run_page.content(subject))


def render(template: str, **content: object) -> str:
    templates = Environment(
        loader=PackageLoader("convnetlab.reports"),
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
    return templates.get_template(template).render(content)


def _percent(share: float | None, decimals: int = 1) -> str:
    return "–" if share is None else f"{share:.{decimals}%}"


def _number(value: float | None, decimals: int = 0) -> str:
    return "–" if value is None else f"{value:,.{decimals}f}"
