"""Sort parquet or WebDataset shards into splits, and notice a missing one."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from dccbench.data.sources.names import held_out_name, is_stray, split_named_in
from dccbench.errors import InputError

log = logging.getLogger(__name__)


def find_shards(root: Path, suffix: str) -> list[Path]:
    """Return the files at the shallowest level that has any; the Hub nests them up to two folders deep."""
    for depth in range(3):
        found = root.glob("*/" * depth + f"*{suffix}")
        if files := [file for file in found if not is_stray(file.relative_to(root).as_posix())]:
            return sorted(files)
    return []


def by_split(root: Path, files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the training shards, which may be none, and the held-out ones."""
    splits: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        splits[split_named_in(str(file.relative_to(root))) or split_named_in(root.name)].append(file)
    for file in splits.pop(None, [])[:1]:
        if not splits:
            raise InputError(f"{file}: its name gives no split. Put train or val in it, or in its folder's.")
        log.warning("%s: left out, with any others whose names give no split.", file)
    held_out = splits[held_out_name(root, [name for name in splits if name])]
    for shards in (splits["train"], held_out):
        if len({file.parent for file in shards}) > 1:
            raise InputError(
                f"{shards[0].parent} and {shards[-1].parent} both hold this split. "
                "Point --data at one data set."
            )
    return splits["train"], held_out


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


def missing_shard(file: Path) -> InputError:
    return InputError(f"{file}: this shard is missing. Download or copy it again.")
