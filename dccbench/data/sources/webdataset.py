"""WebDataset shards: tars in which a sample's files share a name up to its first dot."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dccbench.data.classes import MAX_CLASSES, WORDNET_ID, imagenet_names, numbered, plain
from dccbench.data.sources.names import TEST, is_image, split_named_in
from dccbench.data.sources.shards import by_split, check_numbering, missing_shard
from dccbench.data.sources.tar import Entry, Tar, TarSplit, index_tars
from dccbench.data.splits import Source, Wanted
from dccbench.errors import InputError, one_line
from dccbench.spec.files import read_text
from dccbench.spec.model import IMAGENET_CLASSES

CLASS_NAMES = "classnames.txt"
SHARD_LISTS = ("_info.json", "info.json")
MAX_LABEL_CHARACTERS = 256
_MAX_JSON_BYTES = 2**20
_MAX_LIST_BYTES = 2**25
# Between a sample's label and the WordNet id that its name starts with, in the index.
_SEPARATOR = "\n"


def open_webdataset(root: Path, files: list[Path], wanted: Wanted) -> Source:
    train_files, held_out_files, others, only_split = by_split(root, files, wanted, _has_labels)
    indexed = []
    for shards in [held_out_files, train_files] if train_files and wanted.train else [held_out_files]:
        _check_complete(root, shards)
        indexed.append(index_tars("webdataset", shards, _samples))
    labels = {text.partition(_SEPARATOR)[0] for _, texts in indexed for text in texts}
    if all(re.fullmatch(r"-?[0-9]+", label) for label in labels):
        classes = stored_order = _numbered_classes(root, held_out_files[0], max(map(int, labels)) + 1)
        label_of = {label: int(label) for label in labels}
    else:
        classes, stored_order = tuple(sorted(labels)), None
        label_of = {label: number for number, label in enumerate(classes)}
    held_out, *train = (_labelled(split, texts, label_of, classes) for split, texts in indexed)
    return Source(
        "webdataset",
        classes,
        train[0] if train else None,
        held_out,
        stored_order=stored_order,
        unused=tuple(others.values()),
        has_spare_test=TEST in others,
        only_split=only_split,
    )


def _has_labels(shard: Path) -> bool:
    _, texts = index_tars("webdataset", [shard], _samples)
    return not all(re.match(r"-[0-9]", text) for text in texts)


def _check_complete(root: Path, shards: list[Path]) -> None:
    """timm's shards come with a list of their names, which shows a missing last one too."""
    listed: list[str] = []
    for info in [root / name for name in SHARD_LISTS if (root / name).is_file()][:1]:
        try:
            splits = json.loads(read_text(info, _MAX_LIST_BYTES)).get("splits", {})
            for name, split in splits.items():
                if split_named_in(name) == split_named_in(str(shards[0].relative_to(root))):
                    listed += [Path(file).name.removesuffix(".gz") for file in split.get("filenames", [])]
        except (AttributeError, TypeError, json.JSONDecodeError) as error:
            raise InputError(
                f"{info}: not a list of shards ({one_line(error)}). Mend or remove it."
            ) from None
    names = {shard.name for shard in shards}
    for name in sorted(set(listed) - names):
        raise missing_shard(shards[0].with_name(name))
    if names != set(listed):
        check_numbering(shards)


def _numbered_classes(root: Path, shard: Path, count: int) -> tuple[str, ...]:
    if (root / CLASS_NAMES).is_file():
        return _read_class_names(root / CLASS_NAMES)
    name = re.sub(r"[-_]", "", shard.name.lower())
    if "imagenet1k" in name or ("imagenet" in name and count == IMAGENET_CLASSES):
        return tuple(imagenet_names())
    return numbered(min(count, MAX_CLASSES))


def _read_class_names(file: Path) -> tuple[str, ...]:
    names = tuple(line.strip() for line in read_text(file, _MAX_LIST_BYTES).strip().splitlines())
    if not names or "" in names:
        raise InputError(f"{file}: has an empty line, which would shift the names. Give one name a line.")
    return names


def _labelled(
    split: TarSplit, texts: list[str], label_of: dict[str, int], classes: tuple[str, ...]
) -> TarSplit:
    labels = []
    for position, text in enumerate(texts):
        written, _, id_in_name = text.partition(_SEPARATOR)
        label = label_of[written]
        if not 0 <= label < len(classes):
            fault = (
                f"the label {label} is not one of the {len(classes):,} classes. Use a fully labelled split"
            )
        elif id_in_name and WORDNET_ID.fullmatch(classes[label]) and id_in_name != classes[label]:
            fault = (
                f"its label, {written}, stands for {classes[label]}. List the right order in {CLASS_NAMES}"
            )
        else:
            labels.append(label)
            continue
        raise InputError(f"{split.where(int(np.argmax(split.labels == position)))}: {fault}.")
    return split.relabelled(np.array(labels, dtype=np.int64))


def _samples(tar: Tar) -> Iterator[Entry]:
    images: dict[str, tuple[int, int]] = {}
    labels: dict[str, str] = {}
    notes: dict[str, tuple[int, int]] = {}
    second_images: list[str] = []
    for name, offset, size in tar.files():
        dot = name.find(".", name.rfind("/") + 1)
        key, kind = name[:dot], name[dot:].lower()
        if kind == ".cls":
            labels[key] = tar.read(offset, min(size, MAX_LABEL_CHARACTERS)).decode("utf-8", "replace").strip()
        elif kind == ".json":
            notes[key] = offset, size
        elif is_image(kind) and images.setdefault(key, (offset, size))[0] != offset:
            second_images.append(name)
    if images and not labels and not notes.keys() & images.keys():
        raise InputError(
            f"{tar.path}, {min(images)}: has no label. Give each sample a .cls file or, if the tar holds "
            "class folders, unpack it with `tar -xf` in an empty folder and point --data at that."
        )
    for name in second_images:
        raise InputError(f"{tar.path}, {name}: its sample has another image. Keep one for each name.")
    for key in sorted(labels.keys() - images.keys()):
        raise InputError(f"{tar.path}, {key}.cls: its sample has no image. Make the shard again.")
    for key in sorted(notes.keys() - images.keys()):
        if _json_label(tar, *notes[key]):
            raise InputError(f"{tar.path}, {key}.json: its sample has no image. Make the shard again.")
    for key, (offset, size) in images.items():
        label = labels.get(key) or (_json_label(tar, *notes[key]) if key in notes else "")
        if not label or "\n" in label or not plain(label).isprintable():
            raise InputError(
                f"{tar.path}, {key}: has no label. Give each sample a .cls file, or a .json with a label."
            )
        id_in_name = WORDNET_ID.match(key, key.rfind("/") + 1)
        yield offset, size, f"{label}{_SEPARATOR}{id_in_name[0]}" if id_in_name else label


def _json_label(tar: Tar, offset: int, size: int) -> str:
    try:
        label = json.loads(tar.read(offset, min(size, _MAX_JSON_BYTES)))["label"]
    except (KeyError, TypeError, ValueError):
        return ""
    return str(label)[:MAX_LABEL_CHARACTERS] if isinstance(label, int | str) else ""
