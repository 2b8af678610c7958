"""Which code and libraries are running."""

import hashlib
import platform
import shutil
import subprocess
from importlib import metadata

from dccbench import __version__
from dccbench.records.formats import Code
from dccbench.spec.presets import PACKAGE_FOLDER

_LIBRARIES = ("torch", "timm", "numpy", "pillow", "simplejpeg")


def source_sha256(package: str = "") -> str:
    """Identifies the code where git cannot: in a wheel, or with uncommitted edits."""
    content = hashlib.sha256()
    for path in sorted((PACKAGE_FOLDER / package).rglob("[!.]*.py")):
        content.update(path.relative_to(PACKAGE_FOLDER).as_posix().encode() + path.read_bytes())
    return content.hexdigest()


def current_code() -> Code:
    commit = _git("rev-parse", "HEAD")
    changed = bool(_git("status", "--porcelain", "--", ".")) if commit else None
    return Code(
        version=__version__, source_sha256=source_sha256(), commit=commit, uncommitted_changes=changed
    )


def library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in _LIBRARIES}


def _git(*arguments: str) -> str | None:
    # An installed copy may sit in a venv inside someone else's repository.
    if not (PACKAGE_FOLDER.parent / ".git").exists() or not shutil.which("git"):
        return None
    done = subprocess.run(
        ["git", *arguments], cwd=PACKAGE_FOLDER, capture_output=True, text=True, check=False
    )
    return done.stdout.strip() if done.returncode == 0 else None
