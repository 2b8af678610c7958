"""One run: a model, a seed, a budget and a data set."""

import re

from dccbench.spec.budget import Budget
from dccbench.spec.files import Items, Spec, digest
from dccbench.spec.model import ModelSpec


class DataSpec(Spec):
    """What was found at `--data`. It holds no path, so that moving the data changes no run."""

    name: str
    layout: str
    classes: Items[str]
    train_images: int
    held_out_images: int
    fingerprint: str
    # The total size of a split's image files. None for a split that is fingerprinted by its pixels.
    train_bytes: int | None = None
    held_out_bytes: int | None = None
    # Whether every class has as many held-out images as every other.
    held_out_balanced: bool | None = None
    # The short side that `data pack --resize` shrank the images to.
    resized_to: int | None = None


class CheckpointSpec(Spec):
    name: str
    sha256: str


class RunSpec(Spec):
    suite: str
    model: ModelSpec
    seed: int
    budget: Budget
    data: DataSpec
    # Where a fine-tuning run's weights come from.
    init: "RunSpec | CheckpointSpec | None" = None

    @property
    def steps(self) -> int:
        return self.budget.total_steps(self.data.train_images)

    @property
    def warmup_steps(self) -> int:
        return self.budget.total_warmup_steps(self.data.train_images)

    @property
    def steps_per_epoch(self) -> int:
        return self.budget.steps_per_epoch(self.data.train_images)

    @property
    def budget_id(self) -> str:
        """Runs are comparable when this is equal: the same budget on the same data, pre-training included."""
        parts = {"budget": self.budget.identity(), "data": self.data.fingerprint}
        if self.init:
            parts["init"] = self.init.budget_id if isinstance(self.init, RunSpec) else self.init.sha256
        return digest(parts)[:12]

    @property
    def name(self) -> str:
        """The run folder's name. Equal names mean the same experiment."""
        parts = {"budget": self.budget_id, "model": self.model.identity(), "seed": self.seed}
        spec_hash = digest(parts | ({"init": self.init.name} if isinstance(self.init, RunSpec) else {}))
        return f"{re.sub(r'[^A-Za-z0-9_]+', '_', self.model.name)[:80]}-seed{self.seed}-{spec_hash[:10]}"
