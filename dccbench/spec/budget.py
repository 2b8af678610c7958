"""The budget: every setting that could favour one model over another."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dccbench.errors import InputError
from dccbench.spec.files import Items, Spec, validate

Precision = Literal["fp32", "bf16", "fp16"]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
ProperShare = Annotated[float, Field(ge=0, lt=1)]

ADAMW = "adamw"
MAX_IMAGE_SIZE = 4096
# Of the average that is scored, the most that the first weights may still make up.
MAX_EMA_STARTING_SHARE = 0.01
_FOLLOW_THE_PEAK = ("min_lr", "warmup_lr")
_RIVAL_KEYS = {
    "epochs": "steps",
    "steps": "epochs",
    "warmup_epochs": "warmup_steps",
    "warmup_steps": "warmup_epochs",
}


class Budget(Spec):
    """docs/suites.md describes each key.

    Run hashes leave out values that equal their default, so that a new key keeps old hashes.
    A default must therefore never change.
    """

    image_size: int = Field(ge=1, le=MAX_IMAGE_SIZE)
    batch_size: int = Field(ge=1)
    epochs: Positive | None = None
    steps: int | None = Field(default=None, ge=1)
    precision: Literal["auto", Precision] = "auto"

    optimizer: str = Field(default=ADAMW, pattern=r"^[a-z0-9_]+$")
    lr: Positive
    min_lr: NonNegative = 0.0
    warmup_lr: NonNegative = 0.0
    warmup_epochs: NonNegative | None = None
    warmup_steps: int | None = Field(default=None, ge=0)
    weight_decay: NonNegative = 0.0
    beta1: ProperShare = 0.9
    beta2: ProperShare = 0.999
    adam_eps: Positive = 1e-8
    clip_norm: NonNegative = 0.0
    label_smoothing: ProperShare = 0.0
    drop_path: ProperShare = 0.0
    ema_decay: ProperShare = 0.0

    crop: Literal["none", "pad", "random_resized"] = "none"
    crop_padding: int = Field(default=4, ge=0, le=MAX_IMAGE_SIZE)
    crop_min_area: float = Field(default=0.08, gt=0, le=1)
    flip: Share = 0.0
    randaugment_ops: int = Field(default=0, ge=0, le=16)
    randaugment_magnitude: float = Field(default=9.0, ge=0, le=10)
    randaugment_std: NonNegative = 0.5
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0
    random_erasing: Share = 0.0
    repeated_augmentation: int = Field(default=1, ge=1, le=64)
    eval_crop: float = Field(default=1.0, gt=0, le=1)
    mean: Items[Share] = (0.485, 0.456, 0.406)
    std: Items[Positive] = (0.229, 0.224, 0.225)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give exactly one of epochs and steps")
        if self.warmup_epochs is not None and self.warmup_steps is not None:
            raise ValueError("give only one of warmup_epochs and warmup_steps")
        for key in ("min_lr", "warmup_lr"):
            if getattr(self, key) > self.lr:
                raise ValueError(f"{key} ({getattr(self, key)}) is above lr ({self.lr}). Lower {key}")
        if len(self.mean) != 3 or len(self.std) != 3:
            raise ValueError("mean and std each take three values: red, green and blue")
        return self

    @property
    def sets_normalisation(self) -> bool:
        """Whether the suite names a mean or a deviation, even the default one."""
        return bool({"mean", "std"} & self.model_fields_set)

    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def steps_per_epoch(self, train_images: int) -> int:
        """An epoch's last, short batch is left out, so that every step has the same size."""
        return train_images // self.batch_size

    def total_steps(self, train_images: int) -> int:
        return self.steps or max(1, round((self.epochs or 0) * self.steps_per_epoch(train_images)))

    def total_warmup_steps(self, train_images: int) -> int:
        return self.warmup_steps or round((self.warmup_epochs or 0) * self.steps_per_epoch(train_images))

    def check_fits(self, train_images: int, origin: object) -> None:
        """Refuse a warm-up or an average that is too long for the run."""
        steps = self.total_steps(train_images)
        if (warmup := self.total_warmup_steps(train_images)) > steps:
            key = "warmup_steps" if self.warmup_steps else "warmup_epochs"
            raise InputError(f"{origin}: {key} gives {warmup} steps, more than the run's {steps}. Lower it.")
        # Published decays suit hundreds of thousands of steps.
        if (share := self.ema_decay**steps) > MAX_EMA_STARTING_SHARE:
            highest = MAX_EMA_STARTING_SHARE ** (1 / steps)
            scale = 10 ** (1 - math.floor(math.log10(1 - highest)))
            raise InputError(
                f"{origin}: with ema_decay = {self.ema_decay}, the first weights would make up {share:.0%} "
                f"of the average that is scored after {steps} steps. "
                f"Use --set ema_decay={(math.ceil(highest * scale - 1e-6) - 1) / scale} or less."
            )

    def at(self, point: Mapping[str, Any], origin: object) -> "Budget":
        """Return the budget at a point of a grid or a search, where the other rates follow the peak."""
        peak = point.get("lr")
        if not isinstance(peak, int | float) or not 0 < peak < math.inf or peak == self.lr:
            return self.changed(point, origin)
        # Rounded, so that the last bit of a quotient cannot rename a run.
        followers = {key: float(f"{getattr(self, key) * peak / self.lr:.12g}") for key in _FOLLOW_THE_PEAK}
        return self.changed({**followers, **point}, origin)

    def changed(self, changes: Mapping[str, Any], origin: object) -> "Budget":
        """A new length alone keeps the warm-up's share of the run."""
        replaced = {_RIVAL_KEYS[key] for key in changes if key in _RIVAL_KEYS}
        kept = {
            key: value for key, value in self.model_dump(exclude_unset=True).items() if key not in replaced
        }
        changed = validate(Budget, {**kept, **changes}, origin)
        warmup, length = (self.warmup_steps, self.steps) if self.steps else (self.warmup_epochs, self.epochs)
        same_length = (changed.epochs, changed.steps) == (self.epochs, self.steps)
        if same_length or not warmup or not length or changes.keys() & {"warmup_epochs", "warmup_steps"}:
            return changed
        return changed.model_copy(
            update={
                "warmup_epochs": changed.epochs and changed.epochs * warmup / length,
                "warmup_steps": changed.steps and int(changed.steps * warmup / length),
            }
        )
