"""Find and fetch the ImageNet weights that timm publishes for a model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from timm.data import infer_imagenet_subset

from dccbench.errors import InputError, one_line
from dccbench.models.registry import is_from_timm
from dccbench.models.weights.same_network import same_network
from dccbench.spec.model import ModelSpec

IMAGENET_SIZE = 224
# A tag such as in22k_ft_in1k or ns_jft_in1k stands for more data than ImageNet-1k.
_IMAGENET_1K_ALONE = re.compile(r"(?!.*ft_).*in1k")
_OTHERWISE = "Give a checkpoint file instead."


@dataclass(frozen=True)
class PublishedWeights:
    name: str
    path: Path
    mean: tuple[float, ...]
    std: tuple[float, ...]


def fetch_published(spec: ModelSpec) -> PublishedWeights:
    """Return the weights that the architecture's tag names, or else those trained on ImageNet-1k alone.

    Where timm has none of the latter, its default is taken. A file in the cache needs no network.
    """
    config = timm_config(spec)
    if config and "." not in spec.architecture:
        tagged = timm.models.get_arch_pretrained_cfgs(spec.architecture).values()
        wanted = (
            each for each in tagged if each.has_weights and _IMAGENET_1K_ALONE.fullmatch(each.tag or "")
        )
        config = next((each.to_dict() for each in wanted), config)
    if not config or not (config.get("hf_hub_id") or config.get("url")):
        raise InputError(f"timm has no pretrained weights for {spec.name}. {_OTHERWISE}")
    if not same_network(spec.model_copy(update={"arguments": {}}), spec, IMAGENET_SIZE):
        raise InputError(
            f"{spec.name} is not timm's {spec.architecture} as published, so those would be "
            f"another network's weights. {_OTHERWISE}"
        )
    if infer_imagenet_subset(config) is None:
        raise InputError(f"{spec.name}: its pretrained weights have no ImageNet head. Choose ones that do.")
    name = tagged_name(config)
    try:
        path = _from_hub(hub) if (hub := config.get("hf_hub_id")) else _from_url(config["url"])
    except Exception as error:  # the Hub's client raises its own types, which change between releases
        raise InputError(
            f"{name} could not be fetched ({one_line(error)}). Check the network, or give a checkpoint file."
        ) from None
    return PublishedWeights(name, Path(path), tuple(config["mean"]), tuple(config["std"]))


def timm_config(spec: ModelSpec) -> dict[str, Any] | None:
    """Return what timm knows of the architecture's weights: those that its tag names, or the default."""
    if not is_from_timm(spec):
        return None
    try:
        config = timm.models.get_pretrained_cfg(spec.architecture)
    except RuntimeError:
        tagged = timm.list_pretrained(f"{spec.architecture.partition('.')[0]}.*")
        fix = f"Try {', '.join(tagged[:3])}." if tagged else "Leave the tag out."
        raise InputError(f"{spec.architecture}: timm has no weights with this tag. {fix}") from None
    return config.to_dict() if config else None


def tagged_name(config: dict[str, Any]) -> str:
    return ".".join(filter(None, (config["architecture"], config.get("tag"))))


def _from_url(url: str) -> str:
    """The file goes where timm would keep it."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), progress=False)
    return str(path)


def _from_hub(repository: str) -> str:
    """The cache is asked first: on a node with no network, the Hub's client would wait before it looks."""
    preferred, older = "model.safetensors", "pytorch_model.bin"
    for file in (preferred, older):
        if isinstance(cached := try_to_load_from_cache(repository, file), str):
            return cached
    try:
        return hf_hub_download(repository, preferred)
    except LocalEntryNotFoundError:
        raise
    except EntryNotFoundError:
        return hf_hub_download(repository, older)
