"""The layers use PyTorch and timm by their public names alone, so that a new release cannot break them."""

import ast

import pytest
import torch

from dccbench.kernels.constant import Constant
from dccbench.models import DynamicCircularConv
from tests.support import ROOT

# Python documents a named tuple's methods, and "Extending PyTorch" the dispatch modes, underscore and all.
DOCUMENTED = {"_asdict", "_fields", "_replace", "_python_dispatch"}


def private_names(source):
    """Find imports of another package's private names, and private attributes of anything but `self`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(aliases):
                names += [part for alias in aliases for part in alias.name.split(".")]
            case ast.ImportFrom(module, aliases):
                names += [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Attribute(owner, name) if ast.unparse(owner) != "self":
                names.append(name)
    return {name for name in names if name.startswith("_") and not name.endswith("__")} - DOCUMENTED


@pytest.mark.parametrize("package", ["models", "kernels", "cost", "scaling"])
def test_no_private_name_is_used(package):
    paths = (ROOT / "dccbench" / package).rglob("*.py")
    found = {path: private_names(path.read_bytes()) for path in paths if path.parent.name != "weights"}
    assert found
    assert {path: names for path, names in found.items() if names} == {}


def test_the_search_finds_each_kind():
    source = (
        "import torch._dynamo\nfrom torch.jit._trace import a\nfrom b import _c\ntorch._C.d(self._e, f._g)"
    )
    assert private_names(source) == {"_dynamo", "_trace", "_c", "_C", "_g"}


def test_the_layers_are_right_if_torch_stops_calling_the_one_private_hook(monkeypatch):
    mixer, x = DynamicCircularConv(4, (4, 5), 2).half().double(), torch.randn(2, 4, 5, 4).double()
    expected = mixer(x)
    monkeypatch.delattr(Constant, "_apply")
    assert torch.equal(mixer.half().double()(x), expected)
