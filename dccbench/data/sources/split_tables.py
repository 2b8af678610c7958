"""Splits and labels from CSV files beside the images, as on Kaggle: train.csv, or one file for all."""

import logging
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from dccbench.data.sources.listing import LabelledFiles, check_labels_agree, class_folders, list_images
from dccbench.data.sources.metadata import NoLabelColumnError, Row, add_label, path_key, read_rows
from dccbench.data.sources.names import TEST, is_stray
from dccbench.errors import InputError

log = logging.getLogger(__name__)

_SPLIT_WORDS = {"train": "train(ing)?", "val": "val|valid|validation|dev", TEST: "test(ing)?"}


def split_in(text: str) -> str:
    """Return train, val or test if the text names just one of them, as trainLabels does, and else ""."""
    words = re.split("[^a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", text).lower())
    found = [name for name, said in _SPLIT_WORDS.items() if any(re.fullmatch(said, word) for word in words)]
    return found[0] if len(found) == 1 else ""


def find_tables(root: Path) -> dict[Path, str]:
    """Return the CSV files in a folder and in its splits' folders, each with the split that it names."""
    folders = [root, *(root / name for name in class_folders(root) if split_in(name))]
    return {
        file: split_in(str(file.relative_to(root)))
        for folder in folders
        for file in sorted(folder.glob("*.[cC][sS][vV]"))
        # A competition's sample submission gives the test images made-up labels.
        if not is_stray(file.name) and "submission" not in file.name.lower()
    }


class _ImagesByName:
    """The images under a folder, by each name that a table may give: with or without folders and suffix."""

    def __init__(self, root: Path) -> None:
        names = class_folders(root)
        # Among many folders, one named train is a class.
        has_splits = 2 * sum(bool(split_in(name)) for name in names) >= len(names)
        self.folder_split: dict[str, str] = {}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for path in list_images(root):
            parts = path_key(path.removeprefix(f"{root}/")).split("/")
            self.folder_split[path] = split_in(parts[0]) if has_splits and parts[1:] else ""
            for name in ("/".join(parts[start:]) for start in range(len(parts))):
                self._by_name[name].append(path)
                self._by_name[name.rpartition(".")[0]].append(path)
        self._with_folders = set(self.folder_split.values()) - {""}

    def named(self, file: Path, row: Row, split: str) -> str | None:
        found = self._by_name.get(path_key(row.image), [])
        if split in self._with_folders and "/" not in row.image:
            found = [path for path in found if self.folder_split[path] == split]
        if len(found) > 1:
            raise InputError(
                f"{file}, line {row.line}: {row.image} names both {found[0]} and {found[1]}. "
                "Write each image's folder and suffix, or add a column named split."
            )
        return found[0] if found else None


def list_tables(root: Path) -> dict[str, LabelledFiles]:
    """Return each split that the tables give labels for. Images of no split are under ""."""
    if not (rows := _read_tables(root)):
        return {}
    images = _ImagesByName(root)
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    files: dict[str, Path] = {}
    for (file, named_split), own in rows.items():
        absent = []
        for row in own:
            if row.split and not split_in(row.split):
                raise InputError(
                    f"{file}, line {row.line}: write the split {row.split!r} as train, val or test."
                )
            split = split_in(row.split) or named_split
            if (path := images.named(file, row, split)) is None:
                absent.append(row.image)
            else:
                split = split or images.folder_split[path]
                add_label(labels[split], path, file, row)
                files.setdefault(split, file)
        if len(absent) == len(own) and named_split in ("train", "val"):
            raise InputError(f"{file}: lists no image that is in {root}. The first is {absent[0]}.")
        if absent and len(absent) < len(own):
            log.warning("%s lists %d images that are not there, such as %s.", file, len(absent), absent[0])
    unlisted = sorted(images.folder_split.keys() - {path for own in labels.values() for path in own})
    for path in unlisted:
        if (split := images.folder_split[path]) and split in labels:
            raise InputError(f"{path}: {files[split]} gives it no label. Give it one, or remove the image.")
    if labels and (loose := [path for path in unlisted if not images.folder_split[path]]):
        log.warning("%d images have no label, and are left out, such as %s.", len(loose), loose[0])
    if len(labels) > 1 and "" in labels:
        raise InputError(f"{files['']}: gives {min(labels[''])} no split. Give every image one, or none.")
    # A competition's test table may fill its label column with one made-up value.
    if "train" in labels and len(test := labels.get(TEST, {})) > 1 and len(set(test.values())) == 1:
        del labels[TEST]
    return {
        split: LabelledFiles(list(own), list(own.values()), files[split]) for split, own in labels.items()
    }


def check_tables_agree(root: Path) -> None:
    """Folders that merely store the images must not pass for classes."""
    listings = {}
    with suppress(InputError):  # beside class folders, a table may be about anything
        listings = list_tables(root)
    for paths, labels, file in listings.values():
        folders = (Path(path).relative_to(root).parts[0] for path in paths)
        check_labels_agree(f"{file}:", zip(folders, labels, strict=True), "name it train.csv")


def _read_tables(root: Path) -> dict[tuple[Path, str], list[Row]]:
    """Return the labelled rows of the tables that name a split or, if those have none, of the others."""
    tables, unusable = find_tables(root), None
    for named in (True, False):
        rows = {}
        for file, split in tables.items():
            try:
                if bool(split) == named and (own := [row for row in read_rows(file) if row.label]):
                    rows[file, split] = own
                elif named and split in ("train", "val"):
                    raise InputError(f"{file}: gives no image a label. Fill it in, or remove it.")
            except NoLabelColumnError as error:
                if split in ("train", "val"):
                    raise
                unusable = error
        if rows:
            return rows
    if unusable:
        raise unusable
    return {}
