import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cluster.local_slurm import (
    ACCOUNTING_PROGRAMS,
    PROGRAMS,
    missing_programs,
    running_cluster,
    running_site,
)


@contextmanager
def _slurm_folder(programs, packages):
    if missing := missing_programs(programs):
        pytest.skip(f"needs SLURM, and {', '.join(missing)} is missing: apt-get install {packages}")
    # Not pytest's folder: munge wants a short socket path that every user can reach.
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        Path(name).chmod(0o755)
        patch.setenv("SLURM_CONF", f"{name}/slurm.conf")
        yield Path(name)


@pytest.fixture(scope="session")
def cluster():
    with _slurm_folder(PROGRAMS, "slurm-wlm munge") as folder, running_cluster(folder):
        yield


@pytest.fixture(scope="module")
def site():
    packages = "slurm-wlm munge slurmdbd mariadb-server"
    with _slurm_folder(PROGRAMS + ACCOUNTING_PROGRAMS, packages) as folder, running_site(folder):
        yield
