"""Which differences between a study's models answer which question."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from dccbench.report.stats.studies import Study


class Question(StrEnum):
    GATE = "Does the gate help?"
    RESIDUAL = "Does the second residual help?"
    REDUCTION = "Does r matter?"
    BASELINES = "How does DCCNet compare at an equal budget?"
    DESIGN = "What else matters in the mixer?"
    OTHERS = "How do the other models compare?"


@dataclass(frozen=True)
class Contrast:
    """The sum of these models' scores, each times its weight. Above zero, what is named first is better."""

    question: Question
    name: str
    weights: dict[str, float]


# For each size: the paper's r, then its half and its double.
_REDUCTIONS = {"ti": (16, 8, 32), "nano": (4, 2, 8)}


def contrasts_in(study: Study) -> list[Contrast]:
    """Return those that have a run, finished or not, of each model."""
    sizes = [size for size in _REDUCTIONS if any(f"_{size}" in name for name in study.bundled)]
    planned = [
        Contrast(question, f"{name} ({size})" if len(sizes) > 1 else name, weights)
        for size in sizes
        for question, name, weights in _planned(size)
        if weights.keys() <= study.bundled
    ]
    anchor = next((name for name in ("dccnet_ti", "dccnet_nano") if name in study.bundled), min(study.groups))
    covered = {anchor, *(name for contrast in planned for name in contrast.weights)}
    others = [
        Contrast(Question.OTHERS, f"{name} against {anchor}", {name: 1, anchor: -1})
        for name in study.groups
        if name not in covered
    ]
    return sorted([*planned, *others], key=lambda contrast: list(Question).index(contrast.question))


def _planned(size: str) -> Iterator[tuple[Question, str, dict[str, float]]]:
    gate_two, gate_one = f"dccnet_{size}", f"dccnet_{size}_res1"
    plain_two, plain_one = f"gfnet_{size}_res2", f"gfnet_{size}"
    plus_one = f"dccnet_{size}_plus1"
    own, *others = _REDUCTIONS[size]
    for question, name, first, second in (
        (Question.GATE, "Gate against none, with two residuals", gate_two, plain_two),
        (Question.GATE, "Gate against none, with one residual", gate_one, plain_one),
        (Question.RESIDUAL, "Two residuals against one, with the gate", gate_two, gate_one),
        (Question.RESIDUAL, "Two residuals against one, with no gate", plain_two, plain_one),
        *((Question.REDUCTION, f"r = {r} against r = {own}", f"{gate_two}_r{r}", gate_two) for r in others),
        (Question.BASELINES, "DCCNet against GFNet", gate_two, plain_one),
        (Question.BASELINES, "DCCNet against DeiT", gate_two, f"deit_{size}"),
        (Question.DESIGN, "Gate 1 + α against α", plus_one, gate_two),
        (Question.DESIGN, "Gate 1 + α against none", plus_one, plain_two),
        (Question.DESIGN, "Spatial squeeze against the spectrum's", f"dccnet_{size}_spatial", gate_two),
        (Question.DESIGN, "DCCNet against no mixer", gate_two, f"nomixer_{size}"),
    ):
        yield question, name, {first: 1, second: -1}
    yield (
        Question.GATE,
        "Gate against none, on average",
        {gate_two: 0.5, gate_one: 0.5, plain_two: -0.5, plain_one: -0.5},
    )
    yield (
        Question.RESIDUAL,
        "Two residuals against one, on average",
        {gate_two: 0.5, plain_two: 0.5, gate_one: -0.5, plain_one: -0.5},
    )
    yield (
        Question.DESIGN,
        "The gate's effect with two residuals against one",
        {gate_two: 1, plain_two: -1, gate_one: -1, plain_one: 1},
    )
