"""A model file: architecture only, since the suite owns the budget."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue

from dccbench.errors import InputError, suggest
from dccbench.spec.budget import Budget
from dccbench.spec.files import Items, Spec, SpecFile, read_toml, validate
from dccbench.spec.passed import PASSED
from dccbench.spec.presets import is_path, locate
from dccbench.spec.user_code import Layout, UserCode, joined, names_code, read_code

Arguments = dict[str, JsonValue]

# The architectures that no model file names: it gives its mixers, or its own network.
OWN_MIXER, HYBRID, OWN_NETWORK = "own_mixer", "hybrid", "own_network"
WIDTH = "embed_dim"
IMAGENET_CLASSES = 1000
_FOURIER_MIXERS = {"dcc": "dccnet", "global_filter": "gfnet"}
# What a model file's `mixer` may name, and the architecture that puts it in the shared backbone.
BUNDLED_MIXERS = _FOURIER_MIXERS | {
    name: name
    for name in (
        *("attention", "linear_attention", "pooling", "depthwise", "token_mlp"),
        *("fnet", "afno", "dynamic_filter", "no_mixer"),
    )
}

# Beside the budget's own keys: what timm's builders call the data's shape and the starting weights.
_SUITE_KEYS = {*Budget.model_fields, "budget", "data", "seed", "seeds", "img_size", "in_chans", "num_classes"}
_SUITE_PREFIXES = ("pretrained", "checkpoint")


class ModelSpec(Spec):
    """A network at one input size, with everything needed to build it."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    name: str
    label: str
    architecture: str
    arguments: Arguments = Field(default_factory=dict)
    # Records and run names know it as "mixer", even where it builds a whole network.
    user_code: UserCode | None = Field(default=None, validation_alias="mixer", serialization_alias="mixer")
    # A hybrid's: for each stage, a bundled mixer's architecture, or what `UserCode.at` takes.
    stage_mixers: Items[str] = ()
    # A hybrid's, where the user's mixers take different layouts.
    stage_layouts: Items[Layout] = ()
    # The argument that `match` changes.
    width_argument: str = WIDTH

    @property
    def has_shared_backbone(self) -> bool:
        return self.architecture in (OWN_MIXER, HYBRID, *BUNDLED_MIXERS.values())

    @property
    def may_have_fourier_mixer(self) -> bool:
        """A user's code can hold one, which only building it would show."""
        named = {self.architecture, *self.stage_mixers}
        return self.user_code is not None or not named.isdisjoint(_FOURIER_MIXERS.values())

    def with_arguments(self, arguments: Mapping[str, Any], for_mixer: Mapping[str, Any] = {}) -> "ModelSpec":
        """A bundled mixer takes its arguments among the backbone's."""
        if not (code := self.user_code):
            return self.model_copy(update={"arguments": {**self.arguments, **arguments, **for_mixer}})
        code = code.model_copy(update={"arguments": {**code.arguments, **for_mixer}})
        return self.model_copy(update={"arguments": {**self.arguments, **arguments}, "user_code": code})

    def with_source_of(self, other: UserCode) -> "ModelSpec":
        """Return this model, which a record holds without its code, with code that the user has named."""
        assert self.user_code
        found = {"file": other.file, "sha256": other.sha256, "source": other.source}
        return self.model_copy(update={"user_code": self.user_code.model_copy(update=found)})

    def identity(self) -> dict[str, Any]:
        """Return what decides the network. Its label and its code's file name do not."""
        left_out = {"file", "layout"} if self.user_code and self.user_code.layout == "nhwc" else {"file"}
        return self.model_copy(update={"arguments": self._plain_arguments()}).model_dump(
            mode="json",
            exclude={"label": True, "width_argument": True, "user_code": left_out},
            exclude_defaults=True,
        )

    def _plain_arguments(self) -> Arguments:
        """A pyramid of one stage with the default stem is the flat network, and shares its runs."""
        if not self.has_shared_backbone:
            return self.arguments
        return {
            key: value[0] if isinstance(value, list) and len(value) == 1 else value
            for key, value in self.arguments.items()
            if (key, value) != ("stem", "patch")
        }


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


class ModelFile(SpecFile):
    label: str | None = None
    source: str = ""
    architecture: str | None = None
    width_argument: str = WIDTH
    mixer: Annotated[Items[str], BeforeValidator(_as_list)] = ()
    mixer_layout: Annotated[Items[Layout], BeforeValidator(_as_list)] = ()
    mixer_arguments: Arguments = Field(default_factory=dict)
    arguments: Arguments = Field(default_factory=dict)
    up_to_size: dict[Annotated[str, Field(pattern=r"^[0-9]{1,5}$")], Arguments] = Field(default_factory=dict)


def read_model_file(path: Path) -> ModelFile:
    values = read_toml(path)
    refuse_suite_keys(path, values)
    file = validate(ModelFile, values, path)
    if bool(file.architecture) == bool(file.mixer):
        raise InputError(f"{path}: give exactly one of the keys 'architecture' and 'mixer'.")
    if file.mixer_arguments and not file.mixer:
        raise InputError(f"{path}: mixer_arguments needs a 'mixer'. Move these keys to arguments.")
    for name in file.mixer:
        if name not in BUNDLED_MIXERS and not names_code(name):
            forms = f'Write "my_mixer.py:MyMixer", "package.module:Class" or one of {[*BUNDLED_MIXERS]}.'
            fix = forms if "." in name else suggest(name, BUNDLED_MIXERS, forms)
            raise InputError(f"{path}: unknown mixer {name!r}. {fix}")
    if file.mixer_layout and not any(map(names_code, file.mixer)):
        raise InputError(f"{path}: mixer_layout is for a mixer of your own. Remove it.")
    if len(file.mixer_layout) not in (0, 1, len(file.mixer)):
        raise InputError(f"{path}: give one mixer_layout, or one for each entry of 'mixer'.")
    for arguments in (file.arguments, file.mixer_arguments, *file.up_to_size.values()):
        refuse_suite_keys(path, arguments)
    return file


def is_lone_mixer(reference: str) -> bool:
    """Whether this is a user's mixer with no model file to size its backbone."""
    return reference in PASSED or names_code(reference)


def model_name(reference: str) -> str:
    if is_lone_mixer(reference):
        return PASSED[reference].name if reference in PASSED else reference.rpartition(":")[2]
    return Path(reference).stem if is_path(reference) else reference


def load_model(reference: str, image_size: int) -> ModelSpec:
    """Resolve a bundled name, a model file or a lone mixer for one input size."""
    if is_lone_mixer(reference):
        lone = PASSED.get(reference) or read_code(reference, Path.cwd())
        full_size = load_model("nomixer_ti", image_size).arguments
        return ModelSpec(
            name=lone.name, label=lone.name, architecture=OWN_MIXER, user_code=lone, arguments=full_size
        )
    path = locate("model", reference)
    file = read_model_file(path)
    covering = [size for size in file.up_to_size if image_size <= int(size)]
    arguments = file.arguments | (file.up_to_size[min(covering, key=int)] if covering else {})
    if not file.architecture:
        network = _in_shared_backbone(file, path.parent, arguments)
    elif names_code(file.architecture):
        network = {"architecture": OWN_NETWORK, "user_code": read_code(file.architecture, path.parent)}
    else:
        network = {"architecture": file.architecture}
    network.setdefault("arguments", arguments)
    return ModelSpec(
        name=path.stem, label=file.label or path.stem, width_argument=file.width_argument, **network
    )


def _in_shared_backbone(file: ModelFile, folder: Path, arguments: Arguments) -> dict[str, Any]:
    """Return the fields of a `ModelSpec` that the file's `mixer` decides."""
    fields: dict[str, Any] = {}
    stages = dict(BUNDLED_MIXERS)
    if codes := {name: read_code(name, folder) for name in file.mixer if names_code(name)}:
        whole = joined([*codes.values()])
        layouts = set(file.mixer_layout)
        if len(layouts) > 1:
            fields["stage_layouts"] = file.mixer_layout
        stated = {"arguments": file.mixer_arguments, "layout": layouts.pop() if len(layouts) == 1 else None}
        fields["user_code"] = whole.model_copy(update=stated)
        for name, code in codes.items():
            stages[name] = f":{code.name}" if code.file == whole.file else f"{code.file}:{code.name}"
    else:
        # GFNet has one residual, and its mixer among the others has two, as they do.
        residuals = {"residuals": 2} if file.mixer == ("global_filter",) else {}
        fields["arguments"] = residuals | file.mixer_arguments | arguments
    if len(file.mixer) > 1:
        return fields | {"architecture": HYBRID, "stage_mixers": tuple(stages[name] for name in file.mixer)}
    return fields | {"architecture": BUNDLED_MIXERS.get(file.mixer[0], OWN_MIXER)}


def refuse_suite_keys(origin: object, values: dict[str, Any]) -> None:
    for key in values:
        if key in _SUITE_KEYS or key.startswith(_SUITE_PREFIXES) or "drop" in key:
            raise InputError(
                f"{origin}: {key!r} could favour this model, so a model cannot set it. "
                "Remove it: the suite sets the data, the training and the regularisation for all models."
            )
