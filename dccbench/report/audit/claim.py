"""One row of the audit."""

from dataclasses import dataclass
from typing import Literal

ClaimVerdict = Literal["agrees", "differs", "not measured"]


@dataclass(frozen=True)
class Claim:
    claim: str
    paper: str
    measured: str
    verdict: ClaimVerdict
    note: str = ""
    # For one that differs: whether it changes what the paper shows, or is off in the last digit alone.
    weight: Literal["major", "rounding", ""] = ""
    # A major difference, in a plain sentence.
    finding: str = ""
    # Whether that shows Table 2's comparison not to be like for like.
    is_about_table_2: bool = False


def verdict_of(holds: bool) -> ClaimVerdict:
    return "agrees" if holds else "differs"


def given(printed: float | None) -> float:
    assert printed is not None, "results/paper lacks a figure that the paper prints"
    return printed
