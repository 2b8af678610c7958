"""Size a figure for one or two columns of a paper. matplotlib's own layout would double a report's time."""

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dccbench.report.figures.labels import fitted, width_inches
from dccbench.report.figures.style import DPI, SMALL_POINTS

COLUMN_INCHES, TWO_COLUMNS_INCHES = 3.3, 6.9
PANEL_INCHES = 1.8
_PAD_INCHES = 0.04
_HANDLE_EMS, _HANDLE_GAP_EMS, _COLUMN_GAP_EMS = 1.8, 0.5, 1.2
# matplotlib remembers the sizes of texts for each renderer, and most texts recur.
_RULER = RendererAgg(1, 1, DPI)  # type: ignore[no-untyped-call]


def start_figure(rows: int = 1, columns: int = 1) -> Figure:
    figure = Figure(figsize=(COLUMN_INCHES if columns == 1 else TWO_COLUMNS_INCHES, PANEL_INCHES), dpi=DPI)
    for axes in figure.subplots(rows, columns, squeeze=False).flat:
        for axis in (axes.xaxis, axes.yaxis):
            # The default's ticks would change with the panel's size, after they have been measured.
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], min_n_ticks=3))
    return figure


def start_plot(x_label: str, y_label: str = "") -> tuple[Figure, Axes]:
    figure = start_figure()
    (axes,) = figure.axes
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def add_legend(figure: Figure, entries: Sequence[tuple[str, Artist]]) -> None:
    """Below the panels, in as many columns as fit."""
    room, em = figure.get_figwidth() - 4 * _PAD_INCHES, SMALL_POINTS / 72
    handle, gap = (_HANDLE_EMS + _HANDLE_GAP_EMS) * em, _COLUMN_GAP_EMS * em
    labels = fitted([label for label, _ in entries], room - handle)
    columns = int((room + gap) / (max(map(width_inches, labels)) + handle + gap))
    legend = figure.legend(
        [artist for _, artist in entries],
        ["label"] * len(labels),
        loc="lower center",
        ncols=max(1, columns),
        borderaxespad=0.3,
        borderpad=0,
        columnspacing=_COLUMN_GAP_EMS,
        handlelength=_HANDLE_EMS,
        handletextpad=_HANDLE_GAP_EMS,
        labelspacing=0.3,
    )
    # Before version 3.10, matplotlib drops an entry whose label starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def lay_out(figure: Figure, panel_inches: float = PANEL_INCHES, *, aspect: float | None = None) -> Figure:
    """Keep the width, and make room for the text. `aspect` gives a panel's height as a share of its width."""
    grid = figure.axes[0].get_gridspec()
    assert grid, "every figure comes from start_figure"
    # Rows' labels stay within their panel only at its final height.
    figure.set_figheight(grid.nrows * panel_inches / (figure.subplotpars.top - figure.subplotpars.bottom))
    left, bottom, right, top = (
        max(each) + _PAD_INCHES for each in zip(*(_margins(axes) for axes in figure.axes), strict=True)
    )
    legend = sum(each.get_window_extent(_RULER).height / DPI + 2 * _PAD_INCHES for each in figure.legends)
    width = figure.get_figwidth()
    # Half of the last tick's label may reach past the panel.
    right = max(right, 0.14)
    panel_width = width / grid.ncols - left - right
    panel_height = aspect * panel_width if aspect else panel_inches
    height = grid.nrows * (bottom + panel_height + top) + legend
    figure.set_figheight(height)
    figure.subplots_adjust(
        left=left / width,
        right=1 - right / width,
        bottom=(legend + bottom) / height,
        top=1 - top / height,
        wspace=(left + right) / panel_width,
        hspace=(bottom + top) / panel_height,
    )
    return figure


def _margins(axes: Axes) -> tuple[float, float, float, float]:
    """How many inches its text reaches past its left, bottom, right and top."""
    outer = axes.get_tightbbox(
        _RULER, bbox_extra_artists=[*axes.texts, *axes.child_axes], for_layout_only=True
    )
    inner = axes.bbox
    assert outer, "a panel is always visible"
    return (
        (inner.x0 - outer.x0) / DPI,
        (inner.y0 - outer.y0) / DPI,
        (outer.x1 - inner.x1) / DPI,
        (outer.y1 - inner.y1) / DPI,
    )
