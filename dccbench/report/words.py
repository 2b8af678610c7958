"""Values, counts and commands as people read them."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from pydantic import JsonValue

from dccbench.records.formats import Hardware
from dccbench.records.privacy import portable
from dccbench.report.rows import Row
from dccbench.spec.study import Point

# Each of these moves with the keys after it, so it is named only where it differs by itself.
_FOLLOWS = {
    **dict.fromkeys(("min_lr", "warmup_lr"), ("lr",)),
    **dict.fromkeys(("warmup_epochs", "warmup_steps"), ("epochs", "steps")),
}
_PATH_START = r"""(?<![^\s=,:;'"`(\[])(?:~[A-Za-z][\w.-]*/?|(?:~|\.\.)?/)"""
# Folders may have spaces in their names, so a path is taken to reach to the line's last slash.
_PATH = re.compile(_PATH_START + r"""(?!\s)(?:.*/)?([^\s,;:'"`)\]]*)""")


def listed(parts: Iterable[str | None]) -> str:
    return ", ".join(filter(None, parts))


def counted(count: float | str, noun: str) -> str:
    return f"{count} {noun}{'s' * (str(count) != '1')}"


def printable(value: str) -> str:
    return "".join(character if character.isprintable() else " " for character in value)


def signed(value: float, decimals: int = 2) -> str:
    return f"{value:+z.{decimals}f}".replace("-", "−")


def span_text(values: Sequence[float]) -> str:
    return " to ".join(f"{value:,g}" for value in sorted({min(values), max(values)}))


def value_text(value: JsonValue) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def key_text(key: str) -> str:
    return "learning rate" if key == "lr" else key


def values_text(values: Mapping[str, JsonValue]) -> str:
    return ", ".join(f"{key} = {value_text(value)}" for key, value in values.items())


def differing(points: Sequence[Point]) -> list[Point]:
    """Return, for each point, those of its values that some other point does not share."""

    def place(point: Point, key: str) -> tuple[object, ...]:
        return key, *(point.get(lead) for lead in _FOLLOWS.get(key, ()))

    seen, keys = defaultdict(set), {key for point in points for key in point}
    for point in points:
        for key in keys:
            seen[place(point, key)].add(value_text(point.get(key)))
    return [
        {key: value for key, value in point.items() if value is not None and len(seen[place(point, key)]) > 1}
        for point in points
    ]


def hardware_text(hardware: Hardware) -> str:
    threads = counted(hardware.threads, "thread") if hardware.device == "cpu" else ""
    return listed([hardware.name, threads, counted(hardware.ranks, "rank") * (hardware.ranks > 1)])


def anonymous(message: str) -> str:
    """Return an error's message without paths, or this user's and host's names. A file keeps its name."""
    return portable(_PATH.sub(lambda path: f"…/{path[1]}" if PurePath(path[1]).suffix else "PATH", message))


def command_text(words: Sequence[str]) -> str:
    """Return a command without its paths, or its SLURM settings, which name accounts, people and nodes."""
    shown = []
    for before, word in zip(("", *words), words, strict=False):
        if before == "--slurm" or word.startswith("--slurm="):
            shown.append(re.sub(r"^((?:--slurm=)?[^=]*=).*", r"\1VALUE", word, flags=re.DOTALL))
        else:
            parts = word.split(",") if before == "--models" or word.startswith("--models=") else [word]
            shown.append(",".join(portable(_without_folders(part)) for part in parts))
    return printable(shlex.join(shown))


def _without_folders(word: str) -> str:
    if not (path := re.search(_PATH_START, word)):
        return word
    last = PurePath(word)
    return word[: path.start()] + (last.name if re.search(r"\.(toml|py|json)\b", last.name) else "PATH")


def seeds_text(rows: Iterable[Row]) -> str:
    return counted(span_text([row["seeds"] for row in rows]), "seed")
