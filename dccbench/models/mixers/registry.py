"""From a model's spec to its token mixer. The bundled ones and a user's are built alike."""

from collections.abc import Callable
from inspect import Parameter

from torch import nn

from dccbench.models.backbone import per_stage
from dccbench.models.classifier import Size
from dccbench.models.custom.builder import expects, keywords_of, load_builder
from dccbench.models.custom.mixer import build_custom_mixer
from dccbench.models.mixers import field
from dccbench.models.mixers.fourier import DynamicCircularConv, GlobalFilter
from dccbench.spec.model import OWN_MIXER, WIDTH, ModelSpec

# By the architecture that puts each in the shared backbone. With none, tokens meet only in the final mean.
MIXERS: dict[str, Callable[..., nn.Module | None]] = {
    "afno": field.AFNO,
    "attention": field.Attention,
    "dccnet": DynamicCircularConv,
    "depthwise": field.Depthwise,
    "dynamic_filter": field.DynamicFilter,
    "fnet": field.FNet,
    "gfnet": GlobalFilter,
    "linear_attention": field.LinearAttention,
    "no_mixer": lambda dim, grid: None,
    "pooling": field.Pooling,
    "token_mlp": field.TokenMlp,
}


def bundled_keywords(spec: ModelSpec) -> set[str]:
    """Return what a model's bundled mixers take. These stand among its backbone's arguments."""
    names = MIXERS.keys() & {spec.architecture, *spec.stage_mixers}
    return {key for name in names for key in keywords_of(MIXERS[name])} - {"dim", "grid"}


def custom_keywords(spec: ModelSpec) -> dict[str, Parameter]:
    """Return the keywords that the user's mixers or network name. This imports them."""
    if not (code := spec.user_code):
        return {}
    codes = [code.at(name) for name in spec.stage_mixers if name not in MIXERS] or [code]
    offered = ("dim", "grid", "layer_index") if spec.has_shared_backbone else ()
    return {
        p.name: p for each in codes for p in keywords_of(load_builder(each)).values() if p.name not in offered
    }


def stage_models(spec: ModelSpec) -> list[ModelSpec]:
    """Return a model for each stage, with that stage's mixer and the mixer's arguments alone.

    In a hybrid, a key of `mixer_arguments` is for the user's mixers that name it, else the bundled ones.
    """
    count = len(widths) if isinstance(widths := spec.arguments.get(WIDTH), list) else 1
    code, given = spec.user_code, spec.user_code.arguments if spec.user_code else {}
    of_custom = custom_keywords(spec).keys()
    for_bundled = {key: given[key] for key in given.keys() - of_custom} | spec.arguments

    def stage_model(index: int, mixer: str) -> ModelSpec:
        if not code or mixer in MIXERS:
            keys = sorted(keywords_of(MIXERS[mixer]).keys() & for_bundled.keys())
            arguments = {key: per_stage(key, for_bundled[key], count)[index] for key in keys}
            return ModelSpec(name=spec.name, label=spec.label, architecture=mixer, arguments=arguments)
        own = code if mixer == OWN_MIXER else code.at(mixer)
        named = keywords_of(load_builder(own))
        for_others = (of_custom | bundled_keywords(spec)) - named.keys()
        arguments = {key: value for key, value in given.items() if key not in for_others}
        for key in (key for key in arguments if count > 1 and expects(named.get(key), int, float, bool)):
            arguments[key] = per_stage(key, given[key], count)[index]
        layout = spec.stage_layouts[index] if spec.stage_layouts else code.layout
        own = own.model_copy(update={"arguments": arguments, "layout": layout})
        return ModelSpec(name=spec.name, label=spec.label, architecture=OWN_MIXER, user_code=own)

    mixers = per_stage("mixer", spec.stage_mixers or spec.architecture, count)
    return [stage_model(index, mixer) for index, mixer in enumerate(mixers)]


def build_mixer(stage: ModelSpec, dim: int, grid: Size, layer_index: int = 0) -> nn.Module | None:
    """Build the mixer of a model that has one stage, for any width and grid, without running it."""
    if stage.user_code:
        return build_custom_mixer(stage.user_code, dim, grid, layer_index)
    arguments = {key: stage.arguments[key] for key in bundled_keywords(stage) & stage.arguments.keys()}
    return MIXERS[stage.architecture](dim, grid, **arguments)
