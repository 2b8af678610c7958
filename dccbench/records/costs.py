"""Stored parameter and MAC counts, which let tables be written without torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from dccbench.records.formats import Cost, CountCaveats, Stored
from dccbench.spec.model import ModelSpec
from dccbench.spec.presets import presets_root

Part = Literal["embedding", "mixer", "mlp", "head", "other"]
PARTS: tuple[Part, ...] = get_args(Part)


class ModelCost(CountCaveats):
    model: str
    params: int
    macs: int
    macs_without_fft: int
    # None for a model that fvcore cannot trace, and in a file of version 1.
    fvcore_macs: int | None = None
    image_size: int
    num_classes: int
    parts: dict[Part, Cost]
    spec: ModelSpec

    def as_row(self) -> dict[str, Any]:
        """Every model has the same keys here, though a plain count is stored without its caveats."""
        stored = self.model_dump(mode="json", exclude=set(CountCaveats.model_fields))
        caveats = {key: getattr(self, key) for key in ("macs_note", "elementwise_ops")}
        return (
            stored | caveats | {"uncounted": list(self.uncounted), "declared_macs": self.declared_macs or 0}
        )

    def describes(self, spec: ModelSpec, image_size: int, num_classes: int) -> bool:
        same_shape = (self.image_size, self.num_classes) == (image_size, num_classes)
        return same_shape and self.spec.identity() == spec.identity()


class Costs(Stored):
    FILE_NAME = "costs.json"

    format_version: int = 2
    costs: tuple[ModelCost, ...]


def store_costs(out: Path, new: Sequence[ModelCost]) -> None:
    """Add to a folder's counts, replacing older ones for the same model, size and class count."""
    out.mkdir(parents=True, exist_ok=True)
    stored = Costs.read(out)
    every = (*(stored.costs if stored else ()), *new)
    by_key = {(cost.image_size, cost.num_classes, cost.model): cost for cost in every}
    Costs(costs=tuple(by_key[key] for key in sorted(by_key))).write(out)


def read_costs(folders: Sequence[Path]) -> list[ModelCost]:
    """Return the counts stored in these folders, then those that ship with dccbench."""
    files = (Costs.read(folder) for folder in (*folders, presets_root() / "results"))
    return [cost for file in files if file for cost in file.costs]


def find_cost(costs: Sequence[ModelCost], spec: ModelSpec, image_size: int, classes: int) -> ModelCost | None:
    return next((cost for cost in costs if cost.describes(spec, image_size, classes)), None)
