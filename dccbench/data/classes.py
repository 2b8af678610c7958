"""Give the same classes the same names and numbers, whatever the layout."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dccbench.data.splits import Source
from dccbench.errors import InputError

MAX_CLASSES = 100_000
WORDNET_ID = re.compile(r"n[0-9]{8}(?![0-9])")
# Publishers reword a few of ImageNet's names, such as the second "crane".
_MIN_SAME_NAMES = 990


@functools.cache
def imagenet_names() -> dict[str, str]:
    """ImageNet-1k's readable names by WordNet id, in the sorted order of a 1000-way head."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    return {name: info.label_name_to_description(name) for name in info.label_names()}


def as_wordnet_ids(names: Sequence[str]) -> tuple[str, ...]:
    """Return the WordNet ids that all these names stand for, or else the names as they are."""
    ids = [found[0] for name in names if (found := WORDNET_ID.match(name))]
    # Only WordNet's lists of synonyms have commas. A plain "hen" or "goose" could be anyone's class.
    if not ids and any("," in name for name in names):
        ids = _from_readable_names(names)
    return tuple(ids if len(set(ids)) == len(names) else names)


def _from_readable_names(names: Sequence[str]) -> list[str]:
    known = imagenet_names()
    if len(names) == len(known):
        pairs = zip(names, known.values(), strict=True)
        if sum(ours.split(",")[0] == theirs.split(",")[0] for ours, theirs in pairs) >= _MIN_SAME_NAMES:
            return list(known)
    uses = Counter(known.values())
    id_of = {name: wordnet_id for wordnet_id, name in known.items() if uses[name] == 1}
    return [id_of[name] for name in names if name in id_of]


def numbered(count: int) -> tuple[str, ...]:
    """The names of classes that the data only numbers."""
    return tuple(map(str, range(count)))


def with_sorted_classes(source: Source) -> Source:
    """Keep the classes that have training images, sorted by name, or by value where all are numbers."""
    names = as_wordnet_ids(source.classes)
    by_value = all(re.fullmatch(r"[0-9]{1,18}", name) for name in names)
    kept = range(len(names)) if source.train is None else np.unique(source.train.labels).tolist()
    order = sorted(kept, key=lambda label: (int(names[label]) if by_value else 0, names[label]))
    new_labels = np.full(len(names), -1, dtype=np.int64)
    new_labels[order] = np.arange(len(order))
    held_out = source.held_out.relabelled(new_labels)
    for index in np.flatnonzero(held_out.labels < 0)[:1].tolist():
        raise InputError(
            f"{held_out.where(index)}: its class, {names[source.held_out.labels[index]]}, has no training "
            "images. Add some, or remove the class from the held-out split."
        )
    return replace(
        source,
        classes=tuple(names[label] for label in order),
        train=None if source.train is None else source.train.relabelled(new_labels),
        held_out=held_out,
        stored_order=source.stored_order and as_wordnet_ids(source.stored_order),
    )
