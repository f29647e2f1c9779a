"""Layout of matplotlib panels, and their rendering as a standalone SVG file and as inline SVG.

All lengths are in points, which equal SVG user units.
"""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D

from fedrt.shared.config.registry import TRAITS_BY_STRATEGY

TEXT_COLOR, MUTED_COLOR, GRID_COLOR, BAND_COLOR = "#1c2530", "#5b6673", "#d9dee4", "#e6eef6"
BASELINE_COLOR = "#999999"
FONT_SIZE, TITLE_FONT_SIZE, LINE_HEIGHT = 11, 13, 17
PANEL_GAP, MAX_FILE_WIDTH = 20, 1100
_POINTS_PER_INCH = 72
_RC_PARAMS = {
    "svg.fonttype": "none",  # text stays selectable text
    "text.parse_math": False,  # site and structure names may contain `$`
    # Layout uses the first font, which matplotlib bundles. The others are narrower.
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "font.size": FONT_SIZE,
    "text.color": TEXT_COLOR,
    "grid.color": GRID_COLOR,
    "axes.axisbelow": True,
    "axes.facecolor": "none",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 9),
    "axes.labelcolor": MUTED_COLOR,
    "axes.titley": 1,  # skips the costly automatic placement
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.labelcolor": MUTED_COLOR,
    "ytick.labelcolor": MUTED_COLOR,
}


class Margins(NamedTuple):
    """The space between a panel's border and its axes."""

    left: float
    right: float
    top: float = 26
    bottom: float = 40


class Panel(NamedTuple):
    title: str
    axes: Axes
    width: float
    height: float
    margins: Margins


@dataclass(frozen=True)
class RenderedFigure:
    """One figure as a standalone SVG document, and as one SVG element per panel for the page."""

    title: str
    notes: Sequence[str]
    strategies: Sequence[str]
    document: str
    inline_panels: Sequence[str]
    panel_width: float


@contextmanager
def use_report_style() -> Iterator[None]:
    """Replace the user's matplotlib settings. Build and render figures inside this context."""
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        # The viewer draws the text with its own fonts, so any script is displayed.
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does")
        yield


def get_strategy_color(strategy: str) -> str:
    traits = TRAITS_BY_STRATEGY.get(strategy)
    return traits.color if traits else BASELINE_COLOR


def measure_max_width(texts: Iterable[str], *, is_title: bool = False) -> float:
    return max((_measure_width(text, is_title) for text in texts), default=0)


@lru_cache(maxsize=1024)
def _measure_width(text: str, is_title: bool) -> float:
    size, weight = (TITLE_FONT_SIZE, "bold") if is_title else (FONT_SIZE, "normal")
    font = FontProperties(size=size, weight=weight)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def add_label(
    axes: Axes, text: str, y: float, *, offset: float, x_fraction: float = 0, **style: Any
) -> None:
    """Add `text` at data coordinate `y`, `offset` points right of `x_fraction` of the axes."""
    transform = axes.get_yaxis_transform() + Affine2D().translate(offset, 0)
    axes.text(x_fraction, y, text, transform=transform, va="center_baseline", **style)


class ReportFigure:
    """A grid of panels, with a caption of `title`, `notes` and a legend of `strategies`."""

    def __init__(
        self, name: str, title: str, notes: Sequence[str], strategies: Sequence[str] = ()
    ) -> None:
        self.name, self.title, self.notes, self.strategies = name, title, notes, strategies
        self.panels: list[Panel] = []
        self._figure = Figure(dpi=_POINTS_PER_INCH)

    def add_panel(
        self,
        title: str,
        axes_size: tuple[float, float],
        margins: Margins,
        *,
        x_label: str = "",
        y_label: str = "",
    ) -> Axes:
        """Add axes of `axes_size` (width, height). An axis without a label is hidden."""
        axes = self._figure.add_axes((0, 0, 1, 1), gid=f"{self.name}-{len(self.panels)}")
        axes_width, axes_height = axes_size
        title_width = measure_max_width([title], is_title=True)
        width = max(margins.left + axes_width + margins.right, title_width + 4)
        height = margins.top + axes_height + margins.bottom
        margins = margins._replace(right=width - margins.left - axes_width)
        self.panels.append(Panel(title, axes, width, height, margins))
        transform = axes.transAxes + Affine2D().translate(-margins.left, margins.top - 14)
        axes.text(0, 1, title, transform=transform, size=TITLE_FONT_SIZE, weight="bold")
        for axis, label, position in (
            (axes.xaxis, x_label, (0.5, -22 / axes_height)),
            (axes.yaxis, y_label, ((14 - margins.left) / axes_width, 0.5)),
        ):
            axis.set_visible(bool(label))
            if label:
                axis.set_label_text(label)
                axis.set_label_coords(*position)
                axis.grid(True)
        axes.locator_params(nbins=max(5, int(axes_width / 55)), steps=[1, 2, 5, 10])
        return axes

    def render(self, footer: str) -> RenderedFigure:
        """Draw the figure once, and extract the inline panels from the standalone document."""
        view_boxes = self._arrange_panels([self.title, *self.notes, footer])
        buffer = io.StringIO()
        # The salt makes the ids of markers and clip paths reproducible, and unique in the page.
        with matplotlib.rc_context({"svg.hashsalt": self.name}):
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            self._figure.savefig(buffer, format="svg", metadata=metadata)
        root = _parse_svg(buffer.getvalue())
        groups = {group.attrib.pop("id", None): group for group in root.iter("g")}
        inline_panels: list[str] = []
        for panel, view_box in zip(self.panels, view_boxes, strict=True):
            element = ElementTree.Element("svg", viewBox=view_box)
            element.append(groups[panel.axes.get_gid()])
            if not inline_panels:  # the clip paths of all panels
                element.extend(root.findall("defs[clipPath]"))
            inline_panels.append(_serialize_svg(element, panel.title or self.title))
        return RenderedFigure(
            self.title,
            self.notes,
            self.strategies,
            document=_serialize_svg(root, self.title),
            inline_panels=inline_panels,
            panel_width=max(panel.width for panel in self.panels),
        )

    def _arrange_panels(self, caption_lines: Sequence[str]) -> list[str]:
        """Size the figure, position its panels and caption, and return each panel's viewBox."""
        panel_width = max(panel.width for panel in self.panels)
        column_width = panel_width + PANEL_GAP
        column_count = min(len(self.panels), max(1, int(MAX_FILE_WIDTH // column_width)))
        origins: list[tuple[float, float]] = []
        caption_top = float(PANEL_GAP)
        for start in range(0, len(self.panels), column_count):
            row = self.panels[start : start + column_count]
            origins += [(PANEL_GAP + column_width * i, caption_top) for i in range(len(row))]
            caption_top += max(panel.height for panel in row) + PANEL_GAP
        line_count = len(caption_lines) + bool(self.strategies)
        width = max(column_count * column_width, measure_max_width(caption_lines) + PANEL_GAP)
        width, height = width + PANEL_GAP, caption_top + LINE_HEIGHT * line_count
        self._figure.set_size_inches(width / _POINTS_PER_INCH, height / _POINTS_PER_INCH)
        self._add_caption(caption_lines, height - caption_top)
        view_boxes = []
        for panel, (x, y) in zip(self.panels, origins, strict=True):
            left, right, top, bottom = panel.margins
            axes_width, axes_height = panel.width - left - right, panel.height - top - bottom
            corner = (x + left) / width, 1 - (y + top + axes_height) / height
            panel.axes.set_position((*corner, axes_width / width, axes_height / height))
            view_boxes.append(f"{x:g} {y:g} {panel_width:g} {panel.height:g}")
        return view_boxes

    def _add_caption(self, lines: Sequence[str], y: float) -> None:
        x, points = float(PANEL_GAP), Affine2D()
        for strategy in self.strategies:
            label = f"\N{BLACK SQUARE} {strategy}"
            self._figure.text(x, y, label, transform=points, color=get_strategy_color(strategy))
            x += measure_max_width([label]) + PANEL_GAP
        for index, line in enumerate(lines, bool(self.strategies)):
            color = TEXT_COLOR if line == self.title else MUTED_COLOR
            position = PANEL_GAP, y - LINE_HEIGHT * index
            self._figure.text(*position, line, transform=points, color=color)


def _parse_svg(document: str) -> ElementTree.Element:
    """Parse `document` without namespace prefixes, which HTML does not support."""
    root = ElementTree.fromstring(document)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.items()}
        element.tail = None
    return root


def _serialize_svg(root: ElementTree.Element, label: str) -> str:
    root.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "role": "img", "aria-label": label}
    return ElementTree.tostring(root, encoding="unicode")
