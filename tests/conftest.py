import gc
import os

import pytest
from hypothesis import settings

from dccbench.spec.options import DEFAULT_JOBS as USERS_JOBS

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Let the tests see this machine's GPUs.")


def pytest_configure(config):
    # Most tests expect a CPU's defaults and its determinism. Child processes inherit this.
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collectstart():
    gc.disable()  # importing makes many objects, and little garbage


def pytest_collection_finish():
    # Each run ends with a full collection, which would otherwise walk all that torch has imported.
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, and --gpu")


@pytest.fixture(scope="session", autouse=True)
def _spare_the_users_cache(tmp_path_factory):
    """Set for the whole session, so that wider fixtures and child processes get it too."""
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        yield


@pytest.fixture(scope="session", autouse=True)
def _train_in_this_process():
    """Many tests watch a run's steps, which a fork would hide. `as_users_launch` undoes this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dccbench.spec.options.DEFAULT_JOBS", 0)
        yield


@pytest.fixture
def as_users_launch(monkeypatch):
    """Give each run a process of its own, as the product does."""
    monkeypatch.setattr("dccbench.spec.options.DEFAULT_JOBS", USERS_JOBS)


@pytest.fixture(scope="session", autouse=True)
def _hide_the_published_studies():
    """A made-up study under a bundled suite's name would otherwise change with what `results/` holds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dccbench.report.reading.published_studies", list)
        yield


@pytest.fixture
def beside_the_published(monkeypatch):
    """Set studies among the published ones, as the product does."""
    from dccbench.records.published import published_studies

    monkeypatch.setattr("dccbench.report.reading.published_studies", published_studies)


@pytest.fixture(scope="session")
def digit_folders(tmp_path_factory):
    """Real digits as class folders: 150 to train on and 45 held out."""
    from dccbench.data.dataset import open_dataset

    root, digits = tmp_path_factory.mktemp("digit folders"), open_dataset("digits")
    for name, split, count in (("train", digits.train, 150), ("val", digits.held_out, 45)):
        for index in (number * len(split) // count for number in range(count)):
            folder = root / name / str(split.labels[index])
            folder.mkdir(parents=True, exist_ok=True)
            split.image(index).save(folder / f"{index}.png")
    return root
