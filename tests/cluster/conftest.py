import tempfile
from pathlib import Path

import pytest

from tests.cluster.local_slurm import missing_programs, running_cluster


@pytest.fixture(scope="session")
def cluster():
    if missing := missing_programs():
        pytest.skip(f"needs SLURM, and {', '.join(missing)} is missing: apt-get install slurm-wlm munge")
    # Not pytest's folder: munge wants a short socket path that every user can reach.
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        Path(name).chmod(0o755)
        patch.setenv("SLURM_CONF", f"{name}/slurm.conf")
        with running_cluster(Path(name)):
            yield
