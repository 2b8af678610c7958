"""Find where in a file's tensors a model's weights may be, and which of several sets is meant."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from dccbench.models.weights.read import Place, Weights

# Which set is taken when several fit. Code descended from DeiT's saves "model" and "model_ema" and evaluates
# the first; code descended from timm's saves "state_dict" and "state_dict_ema" and evaluates the second.
PREFERRED = ("model", "state_dict_ema", "state_dict", "model_ema")
UNNAMED = "top-level"
_AVERAGED = re.compile(r"(?i:(?<![a-z])(ema|swa|avg|averaged?|shadow|teacher|momentum))|E(MA|ma)|Avg")
# Left by torch.compile, FSDP and activation checkpointing, around the network or any part of it.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_DATA_PARALLEL = re.compile(r"(?<![^.])module\.")


@dataclass(frozen=True)
class WeightSet:
    """The tensors of one dictionary whose keys start with `prefix`, without it."""

    place: Place
    prefix: str
    weights: Weights

    @property
    def name(self) -> str:
        return ".".join((*self.place, self.prefix)).strip("._/") or UNNAMED


def candidate_sets(tensors: dict[Place, Weights], own: Collection[str]) -> list[WeightSet]:
    """Return the sets that could be a model with the keys `own`, the most preferred first."""
    # An optimiser's state is hundreds of small dictionaries. The largest serves to say what does not fit.
    places = [place for place, stored in tensors.items() if 2 * len(stored) >= len(own)]
    sets: list[WeightSet] = []
    for place in places or [max(tensors, key=lambda place: len(tensors[place]))]:
        weights = _unwrapped(tensors[place], own)
        prefixes = ["", *_prefixes(weights, own)]
        for prefix in prefixes:
            # A second set under a longer prefix is no part of this one.
            others = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
            kept = {
                key.removeprefix(prefix): tensor
                for key, tensor in weights.items()
                if key.startswith(prefix) and (key.removeprefix(prefix) in own or not key.startswith(others))
            }
            if prefix and not others and len(prefixes) == 2:
                # A wrapper around a backbone often has the head beside it.
                beside = {key: tensor for key, tensor in weights.items() if key in own}
                kept = beside | kept if beside.keys().isdisjoint(kept) else kept
            if kept:
                sets.append(WeightSet(place, prefix, kept))
    return sorted(sets, key=_preference)


def _unwrapped(stored: Weights, own: Collection[str]) -> Weights:
    weights = {_WRAPPERS.sub("", key): tensor for key, tensor in stored.items()}
    # A network may have a part of its own that is named module.
    wrapper = re.compile(r"^(module\.)+") if any(map(_DATA_PARALLEL.search, own)) else _DATA_PARALLEL
    bare = {wrapper.sub("", key): tensor for key, tensor in weights.items()}
    return bare if len(bare) == len(weights) else weights


def _prefixes(keys: Collection[str], own: Collection[str]) -> list[str]:
    """Return what stands before the model's keys, where it also starts enough keys to be the model.

    One match suffices, since an official file names most tensors in its own way.
    """
    lengths = {len(key) for key in own}
    found = Counter(key[:-n] for key in keys for n in lengths if n < len(key) and key[-n:] in own)
    own_starts = {key[:end] for key in own for end in range(len(key))}
    likely = [
        prefix
        for prefix, matches in found.items()
        if 2 * matches > len(own)
        or (prefix not in own_starts and 2 * sum(key.startswith(prefix) for key in keys) > len(own))
    ]
    if likely:
        return likely
    # This is a smaller network, and its refusal should not blame the prefix.
    return [prefix for prefix, _ in found.most_common(1) if all(key.startswith(prefix) for key in keys)]


def _preference(found: WeightSet) -> tuple[int, ...]:
    if found.prefix or not set(found.place) <= set(PREFERRED):
        return 1, bool(_AVERAGED.search(found.name))
    return 0, *map(PREFERRED.index, found.place), len(PREFERRED)
