"""How results show themselves in Jupyter. Drawing lives in `reports`, which loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Displayable:
    def figures(self) -> dict[str, "Figure"]:
        """Each of its plots and pictures as a Matplotlib figure, by name."""
        return import_module("convnetlab.reports.display").figures_of(self)

    def _repr_html_(self) -> str:
        return import_module("convnetlab.reports.display").html_of(self)
