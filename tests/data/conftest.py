import logging

import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def warned(caplog, monkeypatch):
    """The log, which the command line detaches from the root logger."""
    monkeypatch.setattr(logging.getLogger("dccbench"), "propagate", True)
    return caplog
