"""Give the same classes the same names and numbers, whatever the layout."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dccbench.data.splits import Source
from dccbench.errors import InputError
from dccbench.records.privacy import storable

MAX_CLASSES = 100_000
WORDNET_ID = re.compile(r"n[0-9]{8}(?![0-9])")
# Publishers reword a few of ImageNet's names, such as the second "crane".
_MIN_SAME_NAMES = 990
# Letters, symbols and marks that show as a space or as nothing, and the full-width forms of ASCII.
_LOOKS = dict.fromkeys([0x115F, 0x1160, 0x2800, 0x3164, 0xFFA0], " ")
_LOOKS |= dict.fromkeys([0, 0x034F, *range(0xFE00, 0xFE10)], "")
_LOOKS |= {0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}


def plain(name: str) -> str:
    """Return a name as it looks: with plain spaces, composed accents, and no invisible characters."""
    if not (name.isascii() and name.isprintable()):
        visible = "".join(char for char in name.translate(_LOOKS) if unicodedata.category(char) != "Cf")
        name = unicodedata.normalize("NFC", visible)
    return " ".join(name.split())


@functools.cache
def imagenet_names() -> dict[str, str]:
    """ImageNet-1k's readable names by WordNet id, in the sorted order of a 1000-way head."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    return {name: info.label_name_to_description(name) for name in info.label_names()}


def standard_names(names: Sequence[str]) -> tuple[str, ...]:
    """Spell ImageNet's and CIFAR-100's classes in one way, whichever copy they come from."""
    # Hugging Face's CIFAR-100 lost a letter. Both spellings sort alike, so no label moves.
    if {"couch", "cra", "crocodile"} <= set(names) and "crab" not in names:
        return tuple("crab" if name == "cra" else name for name in names)
    return as_wordnet_ids(names)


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


def classes_of_texts(texts: Iterable[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the classes of labels that are written as text, and each text's class."""
    names = sorted(set(texts))
    # A spreadsheet or pandas may write 3 as 3.0.
    if names and all(re.fullmatch(r"(0|[1-9][0-9]{0,4})(\.0+)?", plain(name)) for name in names):
        label_of = {name: int(float(plain(name))) for name in names}
        return numbered(max(label_of.values()) + 1), label_of
    spelling: dict[str, str] = {}
    for name in map(plain, names):
        # In handwriting, a and A are two classes.
        if (
            sum(map(str.isalpha, name)) > 1
            and (other := spelling.setdefault(name.casefold().strip(".,*"), name)) != name
        ):
            raise InputError(
                f"the labels {other!r} and {name!r} differ only in capitals or punctuation. "
                "Spell them alike, or rename one if they are two classes."
            )
    return tuple(map(storable, names)), {name: label for label, name in enumerate(names)}


def with_sorted_classes(source: Source) -> Source:
    """Keep the classes that have training images, sorted by name, or by value where all are numbers."""
    source = _with_look_alikes_joined(source)
    names = standard_names(source.classes)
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
        stored_order=source.stored_order and standard_names(source.stored_order),
    )


def _with_look_alikes_joined(source: Source) -> Source:
    """Other names stay as written, since they order the labels. Equal ones, as the two cranes, stay apart."""
    spellings = Counter(map(plain, set(source.classes)))
    keys = [
        (plain(name), -1) if spellings[plain(name)] > 1 else (name, label)
        for label, name in enumerate(source.classes)
    ]
    label_of = {key: label for label, key in enumerate(dict.fromkeys(keys))}
    new_labels = np.array([label_of[key] for key in keys], dtype=np.int64)
    joined = source.with_each_split(lambda split: split.relabelled(new_labels))
    return replace(joined, classes=tuple(name for name, _ in label_of))
