"""Read a TOML file into a typed spec, with errors that name the file, the key and the fix."""

import hashlib
import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from dccbench.errors import InputError, suggest

MAX_FILE_BYTES = 2**20
MAX_NESTING = 32
FILE_FORMAT_VERSION = 1

T = TypeVar("T")
# TOML and JSON give lists, which strict validation would refuse for a tuple.
Items = Annotated[tuple[T, ...], Field(strict=False)]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


def _known_version(version: int) -> int:
    if version > FILE_FORMAT_VERSION:
        raise ValueError(f"this release reads version {FILE_FORMAT_VERSION}. Upgrade dccbench")
    return version


class SpecFile(Spec):
    format_version: Annotated[int, Field(ge=1), AfterValidator(_known_version)] = 1


SpecT = TypeVar("SpecT", bound=Spec)


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(
                f"{path}: over the limit of {max_bytes >> 20} MiB. Check that it is the right file."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8 (in a spreadsheet, CSV UTF-8).") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return _parse_toml(read_text(path), path)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from None


def _parse_toml(text: str, origin: object) -> dict[str, Any]:
    too_deep = InputError(
        f"{origin}: nested more than {MAX_NESTING} levels deep. Check that it is what you meant."
    )
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        raise InputError(f"{origin}: holds a number with thousands of digits. Correct it.") from None
    level: list[Any] = [values]
    for _ in range(MAX_NESTING + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return values


def parse_settings(flag: str, settings: Sequence[str]) -> dict[str, Any]:
    """Read KEY=VALUE flags. The last one for a key wins."""
    return {key: parse_value(text, f"{flag} {key}") for key, text in split_settings(flag, settings)}


def split_settings(flag: str, settings: Sequence[str]) -> Iterator[tuple[str, str]]:
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise InputError(f"{flag} {setting}: write it as KEY=VALUE.")
        yield key, text


def parse_value(text: str, origin: str) -> Any:
    """A value is TOML, and text needs no quotes."""
    try:
        # TOML wants a digit before the point, and people type lr=.001.
        return _parse_toml(f"value = {'0' if text.startswith('.') else ''}{text}", origin)["value"]
    except tomllib.TOMLDecodeError:
        return text


def validate(spec_type: type[SpecT], values: Mapping[str, Any], origin: object) -> SpecT:
    """Build a spec, or report its first fault against `origin`, the file or flag it came from."""
    try:
        return spec_type.model_validate(values)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the more useful news.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(f"{origin}: {_explain(spec_type, fault)}") from None


def _explain(spec_type: type[Spec], fault: ErrorDetails) -> str:
    key = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "extra_forbidden":
        known = _keys(spec_type)
        same_name = [other for other in known if other.split(".")[-1] == fault["loc"][-1]]
        fix = f"Did you mean {same_name[0]!r}?" if same_name else suggest(key, known, "Remove it.")
        return f"unknown key {key!r}. {fix}"
    if fault["type"] == "missing":
        return f"the key {key!r} is missing. Add it."
    if fault["type"] == "value_error":
        reason = fault["msg"].removeprefix("Value error, ")
        return f"{key}: {reason}." if key else f"{reason}."
    if fault["type"] == "too_short":
        return f"{key} is empty. Give it at least one value."
    rule = fault["msg"].removeprefix("Input ").replace("valid tuple", "list in brackets")
    return f"{key} {rule}, not {fault['input']!r}."


def _keys(spec_type: type[Spec]) -> list[str]:
    keys = []
    for name, field in spec_type.model_fields.items():
        keys.append(name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Spec):
            keys += [f"{name}.{inner}" for inner in _keys(field.annotation)]
    return keys
