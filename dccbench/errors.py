"""The error for a mistake that the user can mend, and the exception for a stop."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class InputError(ValueError):
    """The command line prints this one's message alone, and exits with status 2."""


class DisagreementError(Exception):
    """A fast path gave other values than its plain twin."""


class Stopped(KeyboardInterrupt):
    """Training has saved and stopped, on Ctrl-C or another signal. `except Exception` lets it through."""

    def __init__(self, signal: int, results: Any = None) -> None:
        """There are results if the signal came too late to keep any run from finishing."""
        super().__init__("training was stopped. The same call goes on from its last checkpoint")
        self.signal, self.results = signal, results


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    """Return a sentence that offers the nearest choice, or `otherwise` when none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else otherwise


def one_line(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, InputError) else f"{type(error).__name__}: {first_line}"
