"""A diagram of GFNet's block and DCCNet's, as `dccbench.models` computes them."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyBboxPatch, Polygon

from dccbench.report.figures.layout import COLUMN_INCHES
from dccbench.report.figures.looks import BLUE
from dccbench.report.figures.style import DPI, LARGE_POINTS, Plot

# Every length is in inches, from the top left.
Spot = tuple[float, float]

_HEIGHT = 3.62
_BOX_WIDTH, _BOX_HEIGHT, _RADIUS, _SKIP_ASIDE = 0.76, 0.19, 0.062, 0.5
_INK, _PALE, _PALE_BLUE = "#222222", "#F2F2F2", "#DCEDF7"
_ROWS = {
    "input": 0.3,
    "norm1": 0.64,
    "fft": 0.94,
    "filter": 1.34,
    "gate": 1.68,
    "inverse": 1.97,
    "add1": 2.25,
    "norm2": 2.6,
    "mlp": 2.9,
    "add2": 3.18,
    "output": 3.49,
}
_BOXES = {
    "norm1": "LayerNorm",
    "fft": "2D FFT",
    "filter": "× filter G",
    "inverse": "Inverse FFT",
    "norm2": "LayerNorm",
    "mlp": "MLP",
}
_CAPTION = (
    "One block of GFNet and one of DCCNet, with what DCCNet adds in blue. Both multiply the spectrum of the "
    "tokens by a learned filter G. DCCNet also multiplies it by a gate α, one complex number for each image "
    "and channel, which two linear layers compute from the spectrum's mean. DCCNet has a second residual "
    "connection too, where GFNet has one around the whole block."
)


def blocks_plot() -> Plot:
    figure = Figure(figsize=(COLUMN_INCHES, _HEIGHT), dpi=DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, COLUMN_INCHES), ylim=(_HEIGHT, 0))
    axes.set_axis_off()
    _block(axes, 0.56, "GFNet", without=("gate", "add1"))
    _skip(axes, 0.56, _ROWS["input"] + 0.14, "add2", _INK)
    x = 1.83
    _block(axes, x, "DCCNet")
    _skip(axes, x, _ROWS["input"] + 0.14, "add1", BLUE)
    _skip(axes, x, _ROWS["add1"] + 0.14, "add2", _INK)
    aside, middle = x - _SKIP_ASIDE - 0.09, (_ROWS["input"] + _ROWS["add1"]) / 2
    axes.text(aside, middle, "Second residual", color=BLUE, rotation=90, ha="center", va="center")
    _gate(axes, x)
    return Plot("blocks", _CAPTION, figure)


def _block(axes: Axes, x: float, name: str, without: Sequence[str] = ()) -> None:
    axes.text(x, 0.11, name, fontsize=LARGE_POINTS, fontweight="bold", ha="center", va="center")
    above = None
    for step, y in _ROWS.items():
        if step in without:
            continue
        reach = _BOX_HEIGHT / 2
        if step in _BOXES:
            _box(axes, (x, y), _BOXES[step], _INK)
        elif step == "gate":
            _box(axes, (x, y), "× gate α", BLUE)
        elif step.startswith("add"):
            reach = _RADIUS
            _plus(axes, (x, y), BLUE if step == "add1" else _INK)
        else:
            reach = 0.07
            axes.text(x, y, f"Tokens {'in' if step == 'input' else 'out'}", ha="center", va="center")
        if above:
            _arrow(axes, [(x, above), (x, y - reach)], _INK)
        above = y + reach


def _gate(axes: Axes, x: float) -> None:
    """It reads the spectrum before the filter does."""
    aside, width, fork = x + 0.99, 0.84, _ROWS["fft"] + 0.17
    mean, layers = _ROWS["filter"] - 0.01, _ROWS["gate"]
    axes.add_patch(Circle((x, fork), 0.018, color=BLUE, linewidth=0, zorder=3))
    _arrow(axes, [(x, fork), (aside, fork), (aside, mean - _BOX_HEIGHT / 2)], BLUE)
    _box(axes, (aside, mean), "Spectrum mean", BLUE, width)
    _arrow(axes, [(aside, mean + _BOX_HEIGHT / 2), (aside, layers - _BOX_HEIGHT / 2)], BLUE)
    _box(axes, (aside, layers), "Linear W₁, W₂", BLUE, width)
    _arrow(axes, [(aside - width / 2, layers), (x + _BOX_WIDTH / 2, layers)], BLUE)


def _skip(axes: Axes, x: float, fork: float, to: str, colour: str) -> None:
    aside, y = x - _SKIP_ASIDE, _ROWS[to]
    axes.add_patch(Circle((x, fork), 0.018, color=colour, linewidth=0, zorder=3))
    _arrow(axes, [(x, fork), (aside, fork), (aside, y), (x - _RADIUS, y)], colour)


def _box(axes: Axes, centre: Spot, label: str, colour: str, width: float = _BOX_WIDTH) -> None:
    corner = (centre[0] - width / 2, centre[1] - _BOX_HEIGHT / 2)
    fill, shape = _PALE_BLUE if colour == BLUE else _PALE, "round,pad=0,rounding_size=0.03"
    axes.add_artist(
        FancyBboxPatch(corner, width, _BOX_HEIGHT, shape, facecolor=fill, edgecolor=colour, linewidth=0.7)
    )
    axes.text(*centre, label, ha="center", va="center_baseline")


def _plus(axes: Axes, centre: Spot, colour: str) -> None:
    axes.add_artist(Circle(centre, _RADIUS, facecolor="white", edgecolor=colour, linewidth=0.7))
    axes.plot(*centre, "+", color=colour, markersize=5)


def _arrow(axes: Axes, path: Sequence[Spot], colour: str) -> None:
    """Its last stretch is level or upright."""
    *_, (x0, y0), (x, y) = path
    dx, dy = (0.05 * ((end > start) - (end < start)) for start, end in ((x0, x), (y0, y)))
    axes.plot(*zip(*path[:-1], (x - dx, y - dy), strict=True), color=colour, linewidth=0.7)
    head = [(x, y), (x - dx - dy / 2, y - dy - dx / 2), (x - dx + dy / 2, y - dy + dx / 2)]
    axes.add_artist(Polygon(head, color=colour, linewidth=0))
