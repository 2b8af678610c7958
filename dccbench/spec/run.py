"""One run: a model, a seed, a budget and a data set."""

import re
from typing import Literal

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
    # For a search's trial, what stands in for the held-out split: this share of the training split,
    # or the data's own validation split.
    validation: float | Literal["own"] | None = None
    # For a search's final run: the held-out split is the test split, not the validation split beside it.
    scored_on_test: bool = False
    # Of the training split alone: for a trial, before its validation images were taken out.
    train_fingerprint: str | None = None
    # Where the data came undivided: the share of each class that was held out.
    held_out_share: float | None = None
    # Where the files have 16 bits a sample: how many of them the data uses.
    bits: int | None = None


class CheckpointSpec(Spec):
    name: str
    sha256: str


class PretrainedSpec(Spec):
    """A model's own published weights, by their name in timm."""

    source: Literal["timm"]
    name: str
    sha256: str


class Normalisation(Spec):
    mean: Items[float]
    std: Items[float]


class RunSpec(Spec):
    suite: str
    model: ModelSpec
    seed: int
    budget: Budget
    data: DataSpec
    # Where a fine-tuning run's weights come from.
    init: "RunSpec | CheckpointSpec | PretrainedSpec | None" = None
    # The starting weights' own, where it takes the place of the budget's. It is no part of `budget_id`,
    # so that the models stay comparable.
    normalisation: Normalisation | None = None

    @property
    def input_budget(self) -> Budget:
        """The budget with the mean and deviation that this run's images get."""
        return self.budget.model_copy(update=dict(self.normalisation or ()))

    @property
    def is_trial(self) -> bool:
        """A trial's score is on validation images, and belongs in no table but the search's."""
        return self.data.validation is not None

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
    def init_id(self) -> str | None:
        """Equal for models whose starting weights had the same pre-training."""
        return init_id_of(self.init) if self.init else None

    @property
    def budget_id(self) -> str:
        """Equal for one budget on the same data, pre-training included."""
        parts = {"budget": self.budget.identity(), "data": self.data.fingerprint}
        return digest(parts | {"init": self.init_id} if self.init else parts)[:12]

    @property
    def name(self) -> str:
        """The run folder's name. Equal names mean the same experiment."""
        parts = {"budget": self.budget_id, "model": self.model.identity(), "seed": self.seed}
        if isinstance(self.init, RunSpec | PretrainedSpec):
            parts["init"] = self.init.name if isinstance(self.init, RunSpec) else self.init.sha256
        if self.normalisation:
            parts["normalisation"] = self.normalisation.model_dump(mode="json")
        spec_hash = digest(parts)
        return f"{re.sub(r'[^A-Za-z0-9_]+', '_', self.model.name)[:80]}-seed{self.seed}-{spec_hash[:10]}"


def init_id_of(init: RunSpec | CheckpointSpec | PretrainedSpec) -> str:
    if isinstance(init, RunSpec):
        return init.budget_id
    return init.sha256 if isinstance(init, CheckpointSpec) else init.source
