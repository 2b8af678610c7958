"""Read a table of images and their labels: Hugging Face's metadata file, or a CSV file as on Kaggle."""

import csv
import io
import json
import logging
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dccbench.data.classes import plain
from dccbench.data.sources.columns import LABEL_COLUMNS
from dccbench.errors import InputError
from dccbench.records.privacy import storable
from dccbench.spec.files import read_text

log = logging.getLogger(__name__)

METADATA_FILES = ("metadata.csv", "metadata.jsonl")
# Hugging Face marks an unlabelled image with -1. The rest is what pandas and spreadsheets leave.
_NO_LABEL = re.compile(r"|-1(\.0)?|nan|inf|#?n/a|#[a-z/0]+[!?]", re.IGNORECASE)
# Enough for a row for each of ImageNet's training images.
MAX_BYTES = 2**28
# Patterns for the headings of each column, by preference.
_FILE_COLUMNS = (
    *("file_name", "filename", "image_file_name", "file", "image", "path"),
    "(image|img|photo|picture|file)s?_?(file)?_?(name|path|id)?|fname",
    "id|id_code|name",
)
_LABEL_COLUMNS = (*LABEL_COLUMNS, "target", "(class|label|category)_?name", "(class|label|category)_?id")
_SPLIT_COLUMNS = ("split|subset|set|partition",)
# A row number, a second name for the file, or a caption is no label.
_OTHER_COLUMNS = re.compile("|".join(["|unnamed:_0|index|caption|text", *_FILE_COLUMNS, *_SPLIT_COLUMNS]))
_MAX_TITLE_ROWS = 20


class Row(NamedTuple):
    line: int
    image: str
    label: str
    split: str = ""


class NoLabelColumnError(InputError):
    """Such a table may list unlabelled images, or be about something else."""


def find_metadata(folder: Path) -> Path | None:
    return next((folder / name for name in METADATA_FILES if (folder / name).is_file()), None)


def path_key(path: str) -> str:
    """Return one spelling of a path, whichever system or locale wrote it."""
    return unicodedata.normalize("NFC", posixpath.normpath(storable(path)))


def read_rows(file: Path) -> Iterator[Row]:
    """Yield the rows that name an image. One without a label has "" for it."""
    for row in (_json_rows if file.suffix == ".jsonl" else _csv_rows)(file, read_text(file, MAX_BYTES)):
        if row.image:
            label = "" if _NO_LABEL.fullmatch(plain(row.label)) else row.label
            yield row._replace(image=row.image.replace("\\", "/"), label=label)


def add_label(labels: dict[str, str], path: str, file: Path, row: Row) -> None:
    if plain(earlier := labels.setdefault(path, row.label)) != plain(row.label):
        raise InputError(
            f"{file}, line {row.line}: {row.image} is {row.label!r} here and {earlier!r} above. Keep one."
        )


def read_labels(file: Path, folder: Path) -> dict[str, str]:
    """Return the label of each image under `folder` that a metadata file lists, by its `path_key`."""
    listed: dict[str, str] = {}
    for row in read_rows(file):
        add_label(listed, path_key(posixpath.join(file.parent, row.image)), file, row)
    inside = path_key(str(folder)) + "/"
    return {path: label for path, label in listed.items() if label and path.startswith(inside)}


def labels_of(images: Sequence[str], file: Path, folder: Path) -> list[str]:
    listed = read_labels(file, folder)
    labels = [listed.pop(path_key(image), "") for image in images]
    if "" in labels:
        image = images[labels.index("")]
        raise InputError(
            f"{image}: {file} gives it no label. Give it a row with the file_name "
            f"{posixpath.relpath(image, file.parent)} and a label, or remove the image."
        )
    if listed:
        log.warning("%s lists %d images that are not there, such as %s.", file, len(listed), min(listed))
    return labels


def _words(headings: Iterable[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", plain(heading).lower()) for heading in headings]


def _column(headings: Iterable[str], patterns: Sequence[str]) -> int | None:
    names = _words(headings)
    found = (at for pattern in patterns for at, name in enumerate(names) if re.fullmatch(pattern, name))
    return next(found, None)


def _label_column(header: Sequence[str]) -> int | None:
    """A column under any other heading holds the labels only if no other could."""
    others = [at for at, name in enumerate(_words(header)) if not _OTHER_COLUMNS.fullmatch(name)]
    named = _column(header, _LABEL_COLUMNS)
    return others[0] if named is None and len(others) == 1 else named


def _csv_rows(file: Path, text: str) -> Iterator[Row]:
    """The header is the first row that names both columns, which also tells the separator."""
    seen: list[list[str]] = [[]]
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            for header in islice(rows, _MAX_TITLE_ROWS):
                seen.append([heading for heading in header if heading.strip()])
                image, label = _column(header, _FILE_COLUMNS), _label_column(header)
                if image is None or label is None:
                    continue
                split = _column(header, _SPLIT_COLUMNS)
                for row in rows:
                    # The last cell is always an empty one.
                    cells = [cell.strip() for cell in row] + [""] * len(header)
                    if any(cells[len(header) :]):
                        raise csv.Error("more cells than the header has")
                    if row != header:
                        yield Row(
                            rows.line_num, cells[image], cells[label], cells[-1 if split is None else split]
                        )
                return
        except csv.Error as error:
            raise InputError(
                f"{file}, line {rows.line_num}: {error}. Put quotes around a cell that holds {separator!r}."
            ) from None
    raise NoLabelColumnError(
        f"{file}: has the columns {', '.join(max(seen, key=len)[:12]) or '(none)'}. "
        "Name the one with the images file_name, and the one with their classes label."
    )


def _json_rows(file: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line, parse_constant=lambda _: None)  # NaN is no label
            columns = _column(row, _FILE_COLUMNS), _column(row, _LABEL_COLUMNS)
            cells = [list(row.values())[column] for column in columns if column is not None]
        except (AttributeError, RecursionError, TypeError, ValueError):
            cells = []
        if len(cells) != 2 or not all(isinstance(cell, str | int | float) for cell in cells):
            raise InputError(
                f'{file}, line {number}: write each line as {{"file_name": "a.jpg", "label": "cat"}}.'
            )
        yield Row(number, str(cells[0]).strip(), str(cells[1]).strip())
