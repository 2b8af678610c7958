"""Find the files that ship with dccbench."""

from pathlib import Path
from typing import Literal

from dccbench.errors import InputError, suggest

Kind = Literal["suite", "model", "profile"]

DEFAULT_OUT = "outputs"
# Under an output folder, this holds the studies' records.
STUDIES = "studies"
PACKAGE_FOLDER = Path(__file__).resolve().parents[1]
FOLDERS: dict[Kind, str] = {"suite": "benchmark", "model": "models", "profile": "slurm"}


def presets_root() -> Path:
    """Return the folder that holds the bundled files: inside a wheel, or a checkout's root."""
    in_wheel = PACKAGE_FOLDER / "_presets"
    return in_wheel if in_wheel.is_dir() else PACKAGE_FOLDER.parent


def bundled(kind: Kind) -> dict[str, Path]:
    return {path.stem: path for path in sorted((presets_root() / FOLDERS[kind]).glob("[!.]*.toml"))}


def is_path(reference: str) -> bool:
    return reference.lower().endswith(".toml") or "/" in reference or ".py:" in reference


def locate(kind: Kind, reference: str) -> Path:
    """Return the file behind a bundled name or a path."""
    if is_path(reference):
        return Path(reference).expanduser()
    files = bundled(kind)
    if reference not in files:
        fix = suggest(reference, files, f"Use one of {', '.join(files)}, or the path of a .toml file.")
        raise InputError(f"unknown {kind} {reference!r}. {fix}")
    return files[reference]
