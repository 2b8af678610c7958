"""A model file: architecture only, since the suite owns the budget."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue

from dccbench.errors import InputError, suggest
from dccbench.spec.budget import Budget
from dccbench.spec.files import Spec, SpecFile, read_toml, validate
from dccbench.spec.mixer import MixerSpec, names_a_mixer, read_mixer
from dccbench.spec.passed import PASSED
from dccbench.spec.presets import is_path, locate

Arguments = dict[str, JsonValue]

OWN_MIXER = "own_mixer"
IMAGENET_CLASSES = 1000
# What a model file's `mixer` may name, and the architecture that puts it in the shared backbone.
BUNDLED_MIXERS = {"dcc": "dccnet", "global_filter": "gfnet"} | {
    name: name
    for name in (
        *("attention", "linear_attention", "pooling", "depthwise", "token_mlp"),
        *("fnet", "afno", "dynamic_filter"),
    )
}

# Beside the budget's own keys: what timm's builders call the data's shape and the starting weights.
_SUITE_KEYS = {*Budget.model_fields, "budget", "data", "seed", "seeds", "img_size", "in_chans", "num_classes"}
_SUITE_PREFIXES = ("pretrained", "checkpoint")


class ModelSpec(Spec):
    """A network at one input size, with everything needed to build it."""

    name: str
    label: str
    architecture: str
    arguments: Arguments = Field(default_factory=dict)
    mixer: MixerSpec | None = None

    @property
    def has_shared_backbone(self) -> bool:
        return self.architecture in (OWN_MIXER, "no_mixer", *BUNDLED_MIXERS.values())

    def identity(self) -> dict[str, Any]:
        """What decides the network. Its label and its mixer's file name do not."""
        return self.model_dump(mode="json", exclude={"label": True, "mixer": {"file"}}, exclude_defaults=True)


class ModelFile(SpecFile):
    label: str | None = None
    source: str = ""
    architecture: str | None = None
    mixer: str | None = None
    mixer_arguments: Arguments = Field(default_factory=dict)
    arguments: Arguments = Field(default_factory=dict)
    up_to_size: dict[Annotated[str, Field(pattern=r"^[0-9]{1,5}$")], Arguments] = Field(default_factory=dict)


def read_model_file(path: Path) -> ModelFile:
    values = read_toml(path)
    refuse_suite_keys(path, values)
    file = validate(ModelFile, values, path)
    if (file.architecture is None) == (file.mixer is None):
        raise InputError(f"{path}: give exactly one of the keys 'architecture' and 'mixer'.")
    if file.mixer_arguments and not file.mixer:
        raise InputError(f"{path}: mixer_arguments needs a 'mixer'. Move these keys to arguments.")
    for arguments in (file.arguments, file.mixer_arguments, *file.up_to_size.values()):
        refuse_suite_keys(path, arguments)
    return file


def is_lone_mixer(reference: str) -> bool:
    """Whether this is a user's mixer with no model file to size its backbone."""
    return reference in PASSED or names_a_mixer(reference)


def model_name(reference: str) -> str:
    if is_lone_mixer(reference):
        return PASSED[reference].name if reference in PASSED else reference.rpartition(":")[2]
    return Path(reference).stem if is_path(reference) else reference


def load_model(reference: str, image_size: int) -> ModelSpec:
    """Resolve a bundled name, a model file or a lone mixer for one input size."""
    if is_lone_mixer(reference):
        lone = PASSED.get(reference) or read_mixer(reference, Path.cwd(), {})
        full_size = load_model("nomixer_ti", image_size).arguments
        return ModelSpec(
            name=lone.name, label=lone.name, architecture=OWN_MIXER, mixer=lone, arguments=full_size
        )
    path = locate("model", reference)
    file = read_model_file(path)
    covering = [size for size in file.up_to_size if image_size <= int(size)]
    for_size = file.up_to_size[min(covering, key=int)] if covering else {}
    architecture, mixer, arguments = file.architecture or OWN_MIXER, None, file.arguments | for_size
    if file.mixer in BUNDLED_MIXERS:
        architecture, arguments = BUNDLED_MIXERS[file.mixer], file.mixer_arguments | arguments
        if architecture == "gfnet":
            arguments.setdefault("residuals", 2)  # as every other mixer has, though GFNet has one
    elif file.mixer is not None:
        if not names_a_mixer(file.mixer):
            forms = f'Write "my_mixer.py:MyMixer", "package.module:Class" or one of {[*BUNDLED_MIXERS]}.'
            fix = suggest(file.mixer, BUNDLED_MIXERS, forms)
            raise InputError(f"{path}: unknown mixer {file.mixer!r}. {fix}")
        mixer = read_mixer(file.mixer, path.parent, file.mixer_arguments)
    return ModelSpec(
        name=path.stem,
        label=file.label or path.stem,
        architecture=architecture,
        mixer=mixer,
        arguments=arguments,
    )


def refuse_suite_keys(origin: object, values: dict[str, Any]) -> None:
    for key in values:
        if key in _SUITE_KEYS or key.startswith(_SUITE_PREFIXES) or "drop" in key:
            raise InputError(
                f"{origin}: {key!r} could favour this model, so a model cannot set it. "
                "Remove it: the suite sets the data, the training and the regularisation for all models."
            )
