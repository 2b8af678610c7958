"""Rename the keys of an official checkpoint to ours. Keys that are ours already pass unchanged."""

import re
import sys

from torch import nn

from dccbench.models.weights.read import Weights

Rename = tuple[str, str]

_PERFORMER: list[Rename] = [
    (r"\.w$", ".directions"),
    (r"\.mlp\.0\.", ".mlp.fc1."),
    (r"\.mlp\.2\.", ".mlp.fc2."),
]
# For each architecture, regular expressions and their replacements, applied in order.
RENAMES: dict[str, list[Rename]] = {
    "gfnet": [(r"^(blocks\.\d+)\.filter\.", r"\1.mixer.")],
    "t2t_vit": [
        (r"^tokens_to_token\.attention", "patch_embed.performer"),
        (r"^tokens_to_token\.project\.", "patch_embed.proj."),
        *_PERFORMER,
    ],
    "localvit": [(r"\.conv\.conv\.", ".mlp."), (r"\.fc\.0\.", ".fc1."), (r"\.fc\.2\.", ".fc2.")],
    "vitae": [
        (r"^layers\.2\.NC\.", "blocks."),
        (r"^layers\.2\.RC\.PRM\.", "patch_embed.2."),
        (r"^layers\.(\d)\.RC\.PRM\.", r"patch_embed.\1.pyramid."),
        (r"^layers\.(\d)\.RC\.attn\.", r"patch_embed.\1.performer."),
        (r"^layers\.(\d)\.RC\.", r"patch_embed.\1."),
        (r"\.convs\.(\d)\.0\.", r".convs.\1."),
        (r"\.PCM\.", ".conv."),
        *_PERFORMER,
    ],
    "pvt": [
        (r"^cls_token$", "stages.3.cls_token"),
        *((rf"^block{index + 1}\.", f"stages.{index}.blocks.") for index in range(4)),
        *((rf"^(patch_embed|pos_embed){index + 1}\b", rf"stages.{index}.\1") for index in range(4)),
    ],
}

PATCH_KERNEL = "patch_embed.proj.weight"


def rename_keys(weights: Weights, architecture: str) -> Weights:
    renamed = {}
    for key, tensor in weights.items():
        for pattern, replacement in RENAMES.get(architecture, []):
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    return renamed


def convert_with_timm(weights: Weights, model: nn.Module) -> Weights:
    """Apply timm's filter for one of timm's networks. It renames keys and resizes position tables."""
    module = type(model).__module__
    convert = (
        getattr(sys.modules[module], "checkpoint_filter_fn", None) if module.startswith("timm.") else None
    )
    if convert is None:
        return weights
    try:
        converted: Weights = dict(convert(dict(weights), model))
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        # A filter assumes its own network's file. The comparison of keys that follows says what is wrong.
        return weights
    # timm would resample a kernel of another patch size, and so let in a different network.
    if PATCH_KERNEL in weights and PATCH_KERNEL in converted and weights[PATCH_KERNEL].ndim == 4:
        converted[PATCH_KERNEL] = weights[PATCH_KERNEL]
    return converted
