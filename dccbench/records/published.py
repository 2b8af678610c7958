"""The studies that ship with dccbench, among whose arms a user's model can be set without training them."""

from collections.abc import Iterator
from pathlib import Path

from dccbench.records.behaviour import Behaviour
from dccbench.records.correct import Correct
from dccbench.records.folder import StoredRun, read_run
from dccbench.records.formats import Failure, Planned, Result
from dccbench.records.study import Arm, StudyRecord, read_studies
from dccbench.spec.paper import PRINTED
from dccbench.spec.presets import STUDIES, presets_root

# pyproject.toml puts the same files into a wheel.
RUN_FILES = (Planned.FILE_NAME, Result.FILE_NAME, Failure.FILE_NAME, Correct.FILE_NAME, Behaviour.FILE_NAME)


def published_folder() -> Path:
    return presets_root() / "results"


def is_published_folder(folder: Path) -> bool:
    """Whether this is results/, from this release or another. No output folder holds the paper's figures."""
    return (folder / PRINTED).is_file()


def published_studies() -> list[StudyRecord]:
    return read_studies([published_folder()])


def published_runs(arm: Arm) -> dict[str, StoredRun]:
    return {name: run for name in arm.run_names if (run := read_run(published_folder() / "runs" / name))}


def published_files() -> Iterator[Path]:
    """All that the functions above read."""
    yield from published_folder().glob(f"{STUDIES}/*.json")
    for arm in (arm for study in published_studies() for arm in study.arms):
        for run in published_runs(arm).values():
            yield from (run.folder / name for name in RUN_FILES if (run.folder / name).exists())
