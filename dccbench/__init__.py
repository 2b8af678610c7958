"""A reproducibility benchmark for "Dynamic Circular Convolution for Image Classification"."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dccbench.api import InputError, RunsFailedError, load_model, load_results, profile, run, submit

__version__ = "0.2.0"
__all__ = ["InputError", "RunsFailedError", "load_model", "load_results", "profile", "run", "submit"]


def __getattr__(name: str) -> object:
    """Import the API on first use, so that `import dccbench` costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import random
    from importlib import import_module

    state = random.getstate()  # rich draws a number as it loads
    api = import_module("dccbench.api")
    random.setstate(state)
    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
