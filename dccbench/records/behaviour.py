"""What a run's code computed on fixed inputs, by which runs of other code are told apart."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from dccbench.records.formats import Record, Stored

Part = Literal["network", "batches", "backbone"]
PART_NAMES: dict[Part, str] = {
    "network": "the network or its training step",
    "batches": "the augmentation or the schedule",
    "backbone": "the shared backbone or the training step",
}


class Trace(Record):
    """One projection of each of a series of tensors, and how far rounding alone could move it."""

    # A hash of what was traced and under which settings. Only traces of one subject can be compared.
    subject: str
    values: tuple[float, ...]
    tolerances: tuple[float, ...]

    def differs_from(self, other: "Trace") -> bool:
        pairs = zip(self.values, other.values, self.tolerances, other.tolerances, strict=False)
        return len(self.values) != len(other.values) or any(
            abs(own - theirs) > max(tolerances) for own, theirs, *tolerances in pairs
        )


class Behaviour(Stored):
    """`network` is the run's own. `backbone` is a fixed one, which lets two models' runs be compared."""

    FILE_NAME = "behaviour.json"

    traces: dict[Part, Trace]
    # The final weights' logits, added when the run ends.
    outputs: Trace | None = None


def differing_parts(behaviours: Iterable[Behaviour | None]) -> list[Part]:
    """Return the parts in which any of these differ. A run from before these records cannot differ."""
    by_subject: dict[tuple[Part, str], list[Trace]] = defaultdict(list)
    for behaviour in filter(None, behaviours):
        for part, trace in behaviour.traces.items():
            by_subject[part, trace.subject].append(trace)
    differing = {
        part for (part, _), (first, *rest) in by_subject.items() if any(map(first.differs_from, rest))
    }
    return [part for part in PART_NAMES if part in differing]
