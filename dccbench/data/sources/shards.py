"""Sort parquet, Arrow or WebDataset shards into splits, and notice a missing one."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dccbench.data.sources.names import TEST, held_out_name, is_stray, split_named_in
from dccbench.data.splits import OnlySplit, Wanted
from dccbench.errors import InputError

log = logging.getLogger(__name__)


class Shards(NamedTuple):
    """`train` may be empty. `unused` has the first shard of each other labelled split, by its name."""

    train: list[Path]
    held_out: list[Path]
    unused: dict[str, Path]
    only_split: OnlySplit | None


def find_shards(root: Path, suffix: str | tuple[str, ...]) -> list[Path]:
    """Return the files at the shallowest level that has any; the Hub nests them up to two folders deep."""
    for depth in range(3):
        found = (file for file in root.glob("*/" * depth + "*") if file.name.endswith(suffix))
        if files := [file for file in found if not is_stray(file.relative_to(root).as_posix())]:
            return sorted(files)
    return []


def by_split(root: Path, files: list[Path], wanted: Wanted, has_labels: Callable[[Path], bool]) -> Shards:
    """`has_labels` reads a shard, and raises an InputError for a faulty one."""
    splits: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        splits[split_named_in(str(file.relative_to(root))) or split_named_in(root.name) or ""].append(file)
    if splits.keys() == {"train", TEST} and not has_labels(splits[TEST][0]):
        del splits[TEST]
    name, only_split = held_out_name(root, splits, wanted.test)
    if name and (unnamed := splits.pop("", None)):
        if only_split:
            raise InputError(
                f"{unnamed[0]}: its name gives no split. Put val or test in it, or move it away."
            )
        log.warning("%s: left out, with any others whose names give no split.", unnamed[0])
    held_out = splits.pop(name)
    for shards in (splits["train"], held_out):
        if len({file.parent for file in shards}) > 1:
            raise InputError(
                f"{shards[0].parent} and {shards[-1].parent} both hold this split. "
                "Point --data at one data set, with the splits named train and val."
            )
    train, unused = splits.pop("train"), dict[str, Path]()
    for name, (first, *_) in splits.items():
        with suppress(InputError):  # a split that is not used may be in any state
            unused |= {name: first} if has_labels(first) else {}
    return Shards(train, held_out, unused, only_split)


def check_numbering(files: list[Path]) -> None:
    """Shards count from 0 with no gap. Only `-of-N` in their names shows that the last ones are there."""
    parsed = [
        re.fullmatch(r"(.*?)([0-9]{1,9})-of-([0-9]{1,9})\b.*", file.name)
        or re.fullmatch(r"(.*?)([0-9]{1,9})()\.[a-z]+", file.name)
        for file in files
    ]
    if len(files) == 1 and not (parsed[0] and (parsed[0][3] or parsed[0][2].startswith("0"))):
        return  # a lone file, whose number may be a year or a class count
    series: dict[tuple[str, str], dict[int, Path]] = defaultdict(dict)
    for file, parts in zip(files, parsed, strict=True):
        if not parts or series[parts[1], parts[3]].setdefault(int(parts[2]), file) != file:
            if any(parsed):
                raise InputError(f"{file}: does not fit the numbering of the other shards. Remove any copy.")
            return
    if len(series) > 1:
        first, second, *_ = (next(iter(numbered.values())) for numbered in series.values())
        raise InputError(f"{first} and {second.name} are shards of two sets. Keep one set in the folder.")
    for (prefix, stated), numbered in series.items():
        start = int(bool(stated) and 0 not in numbered and int(stated) in numbered)
        expected = range(start, start + int(stated) if stated else max(numbered) + 1)
        if (missing := next((number for number in expected if number not in numbered), None)) is not None:
            width = len(parsed[0][2]) if parsed[0] else 0
            name = f"{prefix}{missing:0{width}}{f'-of-{stated}' if stated else ''}{files[0].suffix}"
            raise missing_shard(files[0].with_name(name))
        for number in numbered.keys() - expected:
            raise InputError(f"{numbered[number]}: is past the last shard. Remove it.")


def damaged_shard(file: Path, kind: str, cause: str) -> InputError:
    start = b""
    with suppress(OSError), file.open("rb") as stream:
        start = stream.read(32)
    if start.startswith(b"version https://git-lfs"):
        return InputError(f"{file}: is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
    if start.startswith(b"\x1f\x8b") and file.suffix == ".tar":
        return InputError(f"{file}: is compressed, despite its name. Add .gz to the name, and gunzip it.")
    return InputError(f"{file}: not {kind} ({cause}). Download it again.")


def missing_shard(file: Path) -> InputError:
    return InputError(f"{file}: this shard is missing. Download or copy it again.")
