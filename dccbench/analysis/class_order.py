"""Decide which of a model's outputs stands for each of a data set's classes."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dccbench.analysis.load import TrainedModel
from dccbench.data.classes import WORDNET_ID, imagenet_names, numbered, standard_names
from dccbench.data.splits import Source
from dccbench.errors import InputError
from dccbench.spec.files import read_text
from dccbench.spec.model import IMAGENET_CLASSES

log = logging.getLogger(__name__)

USUAL_ORDERS = {
    "names": "matched by name to the classes that the weights were trained on",
    "wordnet": "ImageNet's 1,000 classes, sorted by WordNet id",
    "stored": "the label numbers that the data stores",
    "text": "1, 10, 2, as torchvision's ImageFolder sorts names",
    "natural": "1, 2, 10, as timm sorts names",
}
FROM_FILE = "file"


@dataclass(frozen=True)
class ClassOrder:
    """`outputs[n]` is the output for the data's class `n`. Every output competes, used or not."""

    name: str
    outputs: NDArray[np.int64]

    def __str__(self) -> str:
        return f"{self.name} ({USUAL_ORDERS.get(self.name, 'as listed there')})"


def choose_order(source: Source, trained: TrainedModel, data: str, wanted: str | None = None) -> ClassOrder:
    """`wanted` is one of the usual orders, or a file with one class name a line."""
    lists = _usual_lists(source, trained)
    name = wanted or _default_order(source, trained, lists)
    if name in lists:
        names = lists[name]
    elif name in USUAL_ORDERS:
        raise InputError(
            f"{data}: the class order {name!r} does not exist for this data and these weights. "
            f"Give --class-order {', '.join(lists)} or a file."
        )
    else:
        name, names = FROM_FILE, _read_names(Path(name).expanduser(), source, trained.class_count)
    if (lacking := _lacking(source, names)) or len(names) != trained.class_count:
        which = f", which lack {lacking[0]!r}" if lacking else ""
        raise InputError(
            f"{data}: its {len(source.classes)} classes are not the {trained.class_count} that these weights "
            f"know{which}. Give the data that they were trained on, or --class-order FILE."
        )
    if trained.classes and not wanted and name != "names":
        log.warning("%s's classes cannot be matched to the weights' by name, so an order is assumed.", data)
    return ClassOrder(name, _outputs(source, names))


def usual_orders(source: Source, trained: TrainedModel) -> list[ClassOrder]:
    """Return each usual order that has an output for every class with images."""
    return [
        ClassOrder(name, _outputs(source, names))
        for name, names in _usual_lists(source, trained).items()
        if len(names) == trained.class_count and not _lacking(source, names)
    ]


def _usual_lists(source: Source, trained: TrainedModel) -> dict[str, Sequence[str]]:
    """Return the class of each output, under each order that can be formed."""
    is_imagenet = trained.class_count == IMAGENET_CLASSES and all(map(WORDNET_ID.fullmatch, source.classes))
    # Labels that count from 1 leave a class 0 with no image, and one class too many.
    counts_from_1 = source.classes == numbered(trained.class_count + 1) and source.held_out.labels.all()
    sortable = source.classes[1:] if counts_from_1 else source.classes
    lists = {
        "names": standard_names(trained.classes or ()),
        "wordnet": tuple(imagenet_names()) if is_imagenet else None,
        "stored": source.stored_order,
        "text": sorted(sortable),
        "natural": sorted(sortable, key=_natural_key),
    }
    return {name: names for name, names in lists.items() if names}


def _natural_key(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name.lower()))]


def _default_order(source: Source, trained: TrainedModel, lists: dict[str, Sequence[str]]) -> str:
    count, known = trained.class_count, tuple(lists.get("names", ()))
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
    for name in (Counter(names) - Counter(source.classes)).keys() & set(source.classes):
        raise InputError(f"{file}: names {name!r} more than once. Give each class one line.")
    return names


def _outputs(source: Source, names: Sequence[str]) -> NDArray[np.int64]:
    """Classes that share a name, as ImageNet's two cranes do, keep their order. A missing one gets -1."""
    free: dict[str, list[int]] = {}
    for output, name in enumerate(names):
        free.setdefault(name, []).append(output)
    return np.array([free[name].pop(0) if free.get(name) else -1 for name in source.classes])


def _lacking(source: Source, names: Sequence[str]) -> list[str]:
    """Return the classes that have images but no output."""
    outputs = _outputs(source, names)
    return [source.classes[label] for label in np.unique(source.held_out.labels) if outputs[label] < 0]
