"""Labels in a metadata.csv or metadata.jsonl, as in Hugging Face's image folders."""

import csv
import io
import json
import logging
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from dccbench.data.sources.columns import LABEL_COLUMNS
from dccbench.errors import InputError
from dccbench.spec.files import read_text

log = logging.getLogger(__name__)

METADATA_FILES = ("metadata.csv", "metadata.jsonl")
# Hugging Face marks an unlabelled image with -1.
NO_LABEL = ("", "-1", "-1.0")
# Enough for a row for each of ImageNet's training images.
MAX_BYTES = 2**28
_FILE_COLUMNS = ("file_name", "filename", "image_file_name", "file", "image", "path")
_MAX_TITLE_ROWS = 20

# A line's number, its image and its label.
_Row = tuple[int, str, str]


def find_metadata(folder: Path) -> Path | None:
    return next((folder / name for name in METADATA_FILES if (folder / name).is_file()), None)


def read_labels(file: Path, folder: Path) -> dict[str, str]:
    """Return the label of each path under `folder` that the file lists. A label may be empty."""
    text = read_text(file, MAX_BYTES)
    listed: dict[str, str] = {}
    for line, image, label in (_csv_rows if file.suffix == ".csv" else _json_rows)(file, text):
        path = posixpath.normpath(posixpath.join(file.parent, image.replace("\\", "/")))
        if image and listed.setdefault(path, label) != label:
            raise InputError(
                f"{file}, line {line}: {image} is {label!r} here and {listed[path]!r} above. Keep one."
            )
    inside = posixpath.normpath(folder) + "/"
    return {path: label for path, label in listed.items() if path.startswith(inside)}


def labels_of(images: Sequence[str], file: Path, folder: Path) -> list[str]:
    listed = read_labels(file, folder)
    labels = [listed.pop(posixpath.normpath(image), "") for image in images]
    for image, label in zip(images, labels, strict=True):
        if label in NO_LABEL:
            raise InputError(
                f"{image}: {file} gives it no label. Give it a row with the file_name "
                f"{posixpath.relpath(image, file.parent)} and a label, or remove the image."
            )
    if listed:
        log.warning("%s lists %d images that are not there, such as %s.", file, len(listed), min(listed))
    return labels


def _column(headings: Iterable[str], choices: Sequence[str]) -> int | None:
    names = [re.sub(r"[\s-]+", "_", heading.strip().lower()) for heading in headings]
    return next((names.index(choice) for choice in choices if choice in names), None)


def _csv_rows(file: Path, text: str) -> Iterator[_Row]:
    """The header is the first row that names both columns, which also tells the separator."""
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            for header in islice(rows, _MAX_TITLE_ROWS):
                image, label = _column(header, _FILE_COLUMNS), _column(header, LABEL_COLUMNS)
                if image is None or label is None:
                    continue
                for row in rows:
                    cells = [cell.strip() for cell in row] + [""] * len(header)
                    if any(cells[len(header) :]):
                        raise csv.Error("more cells than the header has")
                    if row != header:
                        yield rows.line_num, cells[image], cells[label]
                return
        except csv.Error as error:
            raise InputError(
                f"{file}, line {rows.line_num}: {error}. Put quotes around a cell that holds {separator!r}."
            ) from None
    raise InputError(f"{file}: has no header with the columns file_name and label. Add or rename them.")


def _json_rows(file: Path, text: str) -> Iterator[_Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line, parse_constant=lambda _: None)  # NaN is no label
            columns = _column(row, _FILE_COLUMNS), _column(row, LABEL_COLUMNS)
            cells = [list(row.values())[column] for column in columns if column is not None]
        except (AttributeError, RecursionError, TypeError, ValueError):
            cells = []
        if len(cells) != 2 or not all(isinstance(cell, str | int | float) for cell in cells):
            raise InputError(
                f'{file}, line {number}: write each line as {{"file_name": "a.jpg", "label": "cat"}}.'
            )
        yield number, str(cells[0]).strip(), str(cells[1]).strip()
