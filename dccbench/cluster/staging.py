"""Copy a data set to a node's own disk, once for all the jobs on that node."""

import logging
import os
import shutil
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.spec.files import digest
from dccbench.spec.suite import DIGITS

log = logging.getLogger(__name__)


def stage(data: str, stage_to: str, fingerprint: str) -> str:
    """Return where to read the data. `stage_to` may use the job's variables, such as $TMPDIR."""
    if not stage_to or data == DIGITS:
        return data
    root = Path(os.path.expandvars(stage_to)).expanduser()
    if "$" in str(root) or not root.is_absolute():
        raise InputError(
            f"stage_to is {str(root)!r} on this node. Use a full path, or a variable that jobs have."
        )
    # An archive has the fingerprint of its unpacked folder, but cannot be read from that folder's copy.
    file_name = Path(data).name if Path(data).is_file() else ""
    copy = root / f"dccbench-{os.getuid()}-{digest([fingerprint, file_name])[:16]}"
    root.mkdir(parents=True, exist_ok=True)
    with lock.hold(copy.with_suffix(".lock"), wait=True):
        if not copy.exists():
            log.info("Staging %s to %s", data, copy)
            partial = copy.with_suffix(".partial")
            _copy_contents(Path(data), partial)
            partial.rename(copy)
    return str(copy / file_name)


def _copy_contents(source: Path, target: Path) -> None:
    """Leave permissions behind: a read-only source would give a copy that cannot be finished or removed."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir() if source.is_dir() else [source]:
        if path.is_dir():
            _copy_contents(path, target / path.name)
        else:
            shutil.copyfile(path, target / path.name)
