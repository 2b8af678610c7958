"""A colour and a marker for each model, so that no two in one plot look alike."""

import colorsys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from matplotlib.colors import to_hex

# Okabe and Ito's palette, then tones from Paul Tol's. Markers differ too, for print.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
SKY, PINK, INDIGO, WINE, OLIVE, GREY = "#56B4E9", "#CC79A7", "#332288", "#882255", "#999933", "#666666"
TEAL, BLACK = "#44AA99", "#000000"
_SPARE_COLOURS = (ORANGE, PINK, INDIGO, SKY, WINE, OLIVE, GREY, BLACK, VERMILION, BLUE, GREEN, TEAL)
MARKERS = "os^Dv<>PXphd*"


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str


OWN_LOOK = Look(BLACK, "*")
# A model's nano and Ti sizes share a look, and a mixer has its model's.
USUAL_LOOKS = {
    name.format(size): look
    for size in ("ti", "nano")
    for names, look in {
        ("dccnet_{}", "dcc"): Look(BLUE, "o"),
        ("dcc_fft",): Look(SKY, "."),
        ("gfnet_{}", "global_filter"): Look(VERMILION, "s"),
        ("deit_{}", "attention_{}", "attention"): Look(GREEN, "^"),
        ("attention_naive",): Look(OLIVE, "v"),
        ("gfnet_{}_res2",): Look(ORANGE, "D"),
        ("dccnet_{}_res1",): Look(SKY, "v"),
        ("dccnet_{}_plus1",): Look(PINK, "P"),
        ("dccnet_{}_spatial",): Look(WINE, "X"),
        ("nomixer_{}",): Look(GREY, "h"),
        ("dccnet_ti_r8", "dccnet_nano_r2"): Look(INDIGO, "<"),
        ("dccnet_ti_r32", "dccnet_nano_r8"): Look(OLIVE, ">"),
        ("linear_attention_{}",): Look(TEAL, "<"),
        ("pooling_{}",): Look(GREY, "p"),
        ("depthwise_{}",): Look(WINE, "d"),
        ("token_mlp_{}",): Look(INDIGO, ">"),
        ("fnet_{}",): Look(SKY, "P"),
        ("afno_{}",): Look(PINK, "X"),
    }.items()
    for name in names
}


def distinct_looks(wishes: Sequence[Look | None]) -> list[Look]:
    """Grant each wish whose colour and marker are still free, and give the rest what is least used."""
    looks: dict[int, Look] = {}
    for place, wish in enumerate(wishes):
        if wish and all(wish.colour != had.colour and wish.marker != had.marker for had in looks.values()):
            looks[place] = wish
    taken, uses = {look.colour for look in looks.values()}, Counter(look.marker for look in looks.values())
    colours = (colour for colour in _colours() if colour not in taken)
    for place in range(len(wishes)):
        if place not in looks:
            looks[place] = Look(next(colours), min(MARKERS, key=lambda marker: uses[marker]))
            uses[looks[place].marker] += 1
    return [looks[place] for place in range(len(wishes))]


def _colours() -> Iterator[str]:
    yield from _SPARE_COLOURS
    # Steps of the golden ratio keep each new hue far from those before it.
    for step in count():
        yield to_hex(colorsys.hsv_to_rgb(step * 0.618034 % 1, 0.85, 0.85 - 0.15 * (step % 3)))
