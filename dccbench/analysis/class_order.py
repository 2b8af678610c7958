"""Decide which of a model's outputs stands for each of a data set's classes."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dccbench.data.classes import WORDNET_ID, imagenet_names, numbered, plain, standard_names
from dccbench.data.splits import Source
from dccbench.errors import InputError
from dccbench.spec.files import read_text
from dccbench.spec.model import IMAGENET_CLASSES

USUAL_ORDERS = {
    "names": "matched by name to the classes that the weights were trained on",
    "wordnet": "ImageNet's 1,000 classes, sorted by WordNet id",
    "stored": "the label numbers that the data stores",
    "text": "1, 10, 2, as torchvision's ImageFolder sorts names",
    "natural": "1, 2, 10, as timm sorts names",
}
FROM_FILE = "file"
# How many standard errors another class order must be ahead by, before it is believed.
CLEAR_LEAD = 3
# ImageNet-A is made of images that models get wrong in the same few ways, which rematching rewards.
# Weights that are truly in another order than WordNet's then score more than this share.
MIN_REMATCHED_IMAGENET = 0.3


class Head(NamedTuple):
    """A model's outputs: how many, and their classes where these are known."""

    outputs: int
    classes: tuple[str, ...] | None = None


class OtherClassesError(InputError):
    """The weights are for another task than the data."""


@dataclass(frozen=True)
class ClassOrder:
    """`outputs[n]` is the output for the data's class `n`, or -1."""

    name: str
    outputs: NDArray[np.int64]

    def __str__(self) -> str:
        return f"{self.name} ({USUAL_ORDERS.get(self.name, 'as listed there')})"


def choose_order(source: Source, head: Head, data: str, wanted: str | None = None) -> ClassOrder:
    """`wanted` is one of the usual orders, or a file with one class name a line."""
    lists = _usual_lists(source, head)
    name = wanted or _default_order(source, head, lists)
    if name in lists:
        names = lists[name]
    elif name in USUAL_ORDERS:
        raise InputError(
            f"{data}: the class order {name!r} does not exist for this data and these weights. "
            f"Give --class-order {', '.join(lists)} or a file."
        )
    else:
        name, names = FROM_FILE, _read_names(Path(name).expanduser(), source, head.outputs)
    if (lacking := _lacking(source, names)) or len(names) != head.outputs:
        which = f", which lack {lacking[0]!r}" if lacking else ""
        raise OtherClassesError(
            f"{data}: its {len(source.classes)} classes are not the {head.outputs} that these weights "
            f"know{which}. Give the data that they were trained on, or --class-order FILE."
        )
    return ClassOrder(name, _outputs(source, names))


def better_order(source: Source, head: Head, used: ClassOrder, predicted: NDArray[np.int64]) -> str | None:
    """Return a sentence about an order under which the `predicted` outputs are clearly more often right."""
    labels = source.held_out.labels
    right = used.outputs[labels] == predicted
    others = {
        f"with --class-order {name}": _outputs(source, names)[labels] == predicted
        for name, names in _usual_lists(source, head).items()
        if len(names) == head.outputs and not _lacking(source, names)
    }
    best = max(others, key=lambda name: int(others[name].sum()), default="")
    if not (best and _leads(others[best], right)):
        best = "in an order that is none of the usual ones"
        others[best] = _right_when_rematched(labels, predicted)
        # A model that merely confuses some classes, or always says one, also gains from being rematched.
        is_far_better = others[best].sum() >= 2 * right.sum() and len(np.unique(labels[others[best]])) > 1
        is_too_weak = used.name == "wordnet" and others[best].mean() < MIN_REMATCHED_IMAGENET
        if is_too_weak or not (is_far_better and _leads(others[best], right)):
            return None
    own, better = (f"{100 * marks.mean():.2f}" for marks in (right, others[best]))
    return f"top-1 is {own} in the class order {used.name!r}, but {better} {best}"


def _leads(right: NDArray[np.bool_], than: NDArray[np.bool_]) -> bool:
    """McNemar's test, or a lead of half the images: a handful cannot pass it, however plain the case."""
    lead = int(right.sum()) - int(than.sum())
    return lead > CLEAR_LEAD * math.sqrt((right != than).sum()) or 2 * lead >= len(right)


def _right_when_rematched(labels: NDArray[np.int64], predicted: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Match classes to outputs on half the images and mark the others, so that chance gains nothing."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = (np.unique(values, return_inverse=True)[1] for values in (labels, predicted))
    right, by_class = np.zeros(len(labels), np.bool_), np.argsort(labels, kind="stable")
    for fitted, marked in ((by_class[::2], by_class[1::2]), (by_class[1::2], by_class[::2])):
        counts = np.zeros((rows.max() + 1, columns.max() + 1), np.int32)
        np.add.at(counts, (rows[fitted], columns[fitted]), 1)
        matched = np.zeros(counts.shape, np.bool_)
        matched[linear_sum_assignment(counts, maximize=True)] = True
        right[marked] = (matched & (counts > 0))[rows[marked], columns[marked]]
    return right


def _usual_lists(source: Source, head: Head) -> dict[str, Sequence[str]]:
    """Return the class of each output, under each order that can be formed."""
    is_imagenet = head.outputs == IMAGENET_CLASSES and all(map(WORDNET_ID.fullmatch, source.classes))
    # Labels that count from 1 leave a class 0 with no image, and one class too many.
    counts_from_1 = source.classes == numbered(head.outputs + 1) and source.held_out.labels.all()
    sortable = source.classes[1:] if counts_from_1 else source.classes
    lists = {
        "names": standard_names(head.classes or ()),
        "wordnet": tuple(imagenet_names()) if is_imagenet else None,
        "stored": source.stored_order,
        "text": sorted(sortable),
        "natural": sorted(sortable, key=_natural_key),
    }
    return {name: names for name, names in lists.items() if names}


def _natural_key(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name.lower()))]


def _default_order(source: Source, head: Head, lists: dict[str, Sequence[str]]) -> str:
    count, known = head.outputs, tuple(lists.get("names", ()))
    if known and not _names_say_nothing(source, known):
        return "names"
    if not known and "wordnet" in lists:
        return "wordnet"
    if len(source.stored_order or ()) == count:
        return "stored"
    return "natural" if all(re.fullmatch("[0-9]+", name) for name in source.classes) else "text"


def _names_say_nothing(source: Source, known: tuple[str, ...]) -> bool:
    """Whether the classes are equally many, and one side only numbers them or rewords ImageNet's."""
    if len(source.classes) != len(known) or not _lacking(source, known):
        return False
    if numbered(len(known)) in (source.classes, known):
        return True
    is_numbered_imagenet = source.stored_order is not None and known == tuple(imagenet_names())
    return is_numbered_imagenet and set(known).isdisjoint(source.classes)


def _read_names(file: Path, source: Source, class_count: int) -> Sequence[str]:
    if not file.is_file():
        raise InputError(
            f"{file}: no such file. Give --class-order a file, or one of {', '.join(USUAL_ORDERS)}."
        )
    names: Sequence[str] = [line.strip() for line in read_text(file).splitlines() if line.strip()]
    if len(names) != class_count:
        raise InputError(
            f"{file}: has {len(names)} lines, but the weights have {class_count} outputs. "
            "Write one class name a line, in the outputs' order."
        )
    if _lacking(source, names):
        names = standard_names(names)
    classes = list(map(plain, source.classes))
    for name in (Counter(map(plain, names)) - Counter(classes)).keys() & set(classes):
        raise InputError(f"{file}: names {name!r} more than once. Give each class one line.")
    return names


def _outputs(source: Source, names: Sequence[str]) -> NDArray[np.int64]:
    """Classes that share a name, as ImageNet's two cranes do, keep their order. A missing one gets -1."""
    free: dict[str, list[int]] = {}
    for output, name in enumerate(map(plain, names)):
        free.setdefault(name, []).append(output)
    return np.array([free[name].pop(0) if free.get(name) else -1 for name in map(plain, source.classes)])


def _lacking(source: Source, names: Sequence[str]) -> list[str]:
    """Return the classes that have images but no output."""
    outputs = _outputs(source, names)
    return [source.classes[label] for label in np.unique(source.held_out.labels) if outputs[label] < 0]
