"""Name a class or function that a Python caller passes as a model."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dccbench.errors import InputError
from dccbench.models.custom.builder import load_builder
from dccbench.spec.files import digest
from dccbench.spec.passed import capture, computes_alike
from dccbench.spec.user_code import find_module, is_installed, read_code


def as_reference(builder: Callable[..., Any]) -> str:
    """Return "module:Name" if that file gives the same class, and else the name of a copy of it as it is."""
    name = getattr(getattr(builder, "func", builder), "__name__", None)
    if not name:
        raise InputError(
            f"give a mixer's class, such as {type(builder).__name__}, and not an instance of it."
        )
    module = sys.modules.get(builder.__module__)
    if module and getattr(module, name, None) is builder and getattr(module, "__spec__", None):
        reference = f"{builder.__module__}:{name}"
        # From a package that was not imported from anywhere, or a file that no longer defines it.
        with suppress(ValueError):
            found = find_module(builder.__module__, Path.cwd())
            is_its_file = found and str(found[1]) == module.__file__
            if is_its_file and (
                is_installed(module.__name__, module.__file__) or _is_as_written(builder, reference)
            ):
                return reference
    return capture(builder, name if name.isidentifier() else "mixer")


def _is_as_written(builder: Callable[..., Any], reference: str) -> bool:
    """The caller may have set an attribute or a helper's variable, or edited the file, since importing it."""
    code = read_code(reference, Path.cwd())
    # Under another hash it is a copy that nothing runs, so none of its caches is ever filled.
    return computes_alike(builder, load_builder(code.model_copy(update={"sha256": digest(code.sha256)})))
