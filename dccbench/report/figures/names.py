"""File names that say what a figure shows, and are safe whatever a user called a suite or a model."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import count

MOST_CHARACTERS = 60


def slug(text: str) -> str:
    """Lower case, since some file systems know no other, and with no dot, which LaTeX reads as a suffix."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall(r"\w+", re.sub(r"(?<=\d)\.(?=\d)", "_", plain)))[:MOST_CHARACTERS].strip("-")


def unused(name: str, taken: set[str]) -> str:
    """Number the name if it is taken, and take it."""
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    taken.add(free := next(each for each in names if each not in taken))
    return free


def stems(subjects: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    """Each subject is a name and some details, of which only those that tell namesakes apart are used."""
    taken: set[str] = set()
    found = []
    for name, details in subjects:
        namesakes = [theirs for other, theirs in subjects if slug(other) == slug(name)]
        telling = [each for each in details if not all(each in theirs for theirs in namesakes)]
        found.append(unused(f"{slug(name) or 'study'}-{slug(' '.join(telling))}".strip("-"), taken))
    return found
