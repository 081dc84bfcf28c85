"""The base of results that show themselves in Jupyter."""

from typing import TYPE_CHECKING, ClassVar, Protocol

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Renderer(Protocol):
    """The interface through which `reports` draws a result."""

    def figures(self, result: object) -> dict[str, "Figure"]: ...

    def html(self, result: object) -> str: ...


class Displayable:
    """A result that knows nothing of drawing, and leaves it to the renderer that `api` sets."""

    renderer: ClassVar[Renderer]

    def figures(self) -> dict[str, "Figure"]:
        """Draw each of its plots and pictures as a Matplotlib figure, by name."""
        return self.renderer.figures(self)

    def _repr_html_(self) -> str:
        return self.renderer.html(self)
