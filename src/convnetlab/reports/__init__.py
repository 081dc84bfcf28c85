"""Pages and figures, drawn from stored results alone.

Matplotlib is slow to import, so these entry points load the rest of the package on first use.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from convnetlab.runs.audit import Audit
from convnetlab.runs.run import RunResults
from convnetlab.studies.results import Study
from convnetlab.utils.files import write_files

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_page(subject: RunResults | Study | Audit, path: Path) -> Path:
    """Write the self-contained HTML page of a run, a study or a check."""
    from convnetlab.reports.pages import render_page

    write_files({path: render_page(subject)})
    return path


class NotebookRenderer:
    """The renderer of `Displayable` results, as figures or as HTML."""

    def figures(self, result: object) -> dict[str, "Figure"]:
        from convnetlab.reports.notebook import figures_of

        return figures_of(result)

    def html(self, result: object) -> str:
        from convnetlab.reports.notebook import html_of

        return html_of(result)
