"""Fit users' text into a figure, with no two labels alike."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from dccbench.report.figures.style import SMALL_POINTS
from dccbench.report.tables.table import printable

MOST_CHARACTERS = 160
LINE_INCHES = 1.2 * SMALL_POINTS / 72


def fitted(labels: Sequence[str], inches: float) -> list[str]:
    """Wrap each label to a width. Any that would then read alike are numbered."""
    texts = [_shortened(" ".join(printable(label).split())) for label in labels]
    if max(Counter(texts).values(), default=0) > 1:
        texts = [f"({number}) {text}" for number, text in enumerate(texts, start=1)]
    return [_wrapped(text, inches) for text in texts]


def width_inches(label: str) -> float:
    return max(map(_line_inches, label.split("\n")))


def height_inches(label: str) -> float:
    return LINE_INCHES * (label.count("\n") + 1)


@lru_cache(maxsize=4096)
def _line_inches(line: str) -> float:
    font = FontProperties(size=SMALL_POINTS)
    return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] / 72


def _shortened(text: str) -> str:
    """Similar names tend to differ at the end, and the marks stand there too."""
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]}…{text[-half:]}"


def _wrapped(text: str, inches: float) -> str:
    # A line must not end inside "lr = 0.1".
    text = text.replace(" = ", "\0=\0")
    label, characters = text.replace("\0", " "), len(text)
    while characters > 1 and (width := width_inches(label)) > inches:
        longest = max(map(len, label.split("\n")))
        characters = max(1, min(longest - 1, round(longest * inches / width) + 1))
        label = textwrap.fill(text, characters).replace("\0", " ")
    return label
