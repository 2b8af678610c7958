import importlib
import json
import linecache
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch

import dccbench
from dccbench.errors import InputError
from dccbench.models import GlobalFilter, create_model
from dccbench.models.mixers.registry import build_mixer
from dccbench.models.passed import as_reference
from dccbench.models.registry import resolve_model
from tests.support import ROOT, TINY, refused, results, run_folders, succeed

BACKBONE = "\n[arguments]\nembed_dim = 8\ndepth = 2\npatch_size = 4"
MIXER = """
from torch import nn
{imports}

class Shift(nn.Module):
    def __init__(self, dim, grid):
        super().__init__()
        self.f = nn.Linear(dim, dim)

    def forward(self, x):
        return self.f(x.roll({steps}, 1))
"""
ONE_STEP = {"budget": {"steps": 1}}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "mine.toml"


def rows_shifted(model):
    mixer = build_mixer(model if hasattr(model, "user_code") else resolve_model(str(model), 8), 1, (5, 1))
    mixer.f = torch.nn.Identity()
    return mixer(torch.arange(5).view(1, 5, 1, 1)).argmin().item()


@pytest.mark.parametrize(
    ("named", "file", "imports", "steps", "helper"),
    [
        ("m.py", "m.py", "from helper import STEPS", "STEPS", "helper.py"),
        ("m.v2.py", "m.v2.py", "from .helper import STEPS", "STEPS", "helper.py"),
        ("m.py", "m.py", "import ops.helper", "ops.helper.STEPS", "ops/helper.py"),
        ("m.py", "m.py", "def late():\n    import helper as h\n    return h.STEPS", "late()", "helper.py"),
        ("sub/m.py", "sub/m.py", "from ops import helper", "helper.STEPS", "ops/helper.py"),
        ("lab/sub/m.py", "lab/sub/m.py", "from ..helper import *", "STEPS", "lab/helper.py"),
        ("lab.sub.m", "lab/sub/m.py", "from lab.helper import STEPS", "STEPS", "lab/helper.py"),
        ("lab.sub", "lab/sub/__init__.py", "from . import helper", "helper.STEPS", "lab/sub/helper.py"),
    ],
)
def test_a_mixers_neighbours_are_read_once_and_hashed(tmp_path, named, file, imports, steps, helper):
    packages = {"lab/__init__.py": "", "lab/sub/__init__.py": "", "unused.py": "raise SystemExit"}
    files = {file: MIXER.format(imports=imports, steps=steps), "mine.toml": f'mixer = "{named}:Shift"'}
    specs = [
        resolve_model(str(write(tmp_path, packages | files | {helper: f"STEPS = {count}"})), 8)
        for count in (1, 2)
    ]
    (tmp_path / helper).unlink()

    assert specs[0].identity() != specs[1].identity()
    assert [rows_shifted(pickle.loads(pickle.dumps(spec))) for spec in specs] == [1, 2]
    assert not {"helper", "lab", "ops"} & sys.modules.keys()


def test_an_installed_class_is_named_by_its_module(tmp_path):
    model = write(tmp_path, {"mine.toml": f'mixer = "dccbench.models:GlobalFilter"{BACKBONE}'})
    assert type(create_model(model, img_size=8).blocks[0].mixer) is GlobalFilter
    assert type(create_model(GlobalFilter, img_size=8, depth=1).blocks[0].mixer) is GlobalFilter
    model.write_text('mixer = "no_such.module:Mixer"')
    with pytest.raises(InputError, match=r"no module 'no_such\.module'"):
        create_model(model)


def test_only_a_mixer_that_asks_is_told_its_layer():
    def told(dim, grid, layer_index):
        return torch.nn.Softmax(layer_index + 1)

    assert [block.mixer.dim for block in create_model(told, img_size=8, depth=3, embed_dim=4).blocks] == [
        1,
        2,
        3,
    ]
    with pytest.raises(InputError, match=r"'depth'.*layer_index"):
        create_model(lambda dim, grid, depth: None, img_size=8)


def test_triton_finds_the_source_of_a_kernel_in_a_neighbour(tmp_path):
    pytest.importorskip("triton")
    kernel = "import triton\n\n@triton.jit\ndef kernel(pointer):\n    return pointer + 41\n"
    source = "from ops import kernel\nfrom torch import nn\ndef Mixer(*_):\n    m = nn.Identity()\n"
    files = {"ops.py": kernel, "m.py": f"{source}    m.text = kernel.src\n    return m"}
    spec = resolve_model(str(write(tmp_path, files | {"mine.toml": 'mixer = "m.py:Mixer"'})), 8)
    (tmp_path / "ops.py").unlink()
    assert "pointer + 41" in build_mixer(spec, 1, (2, 2)).text


def test_a_seed_set_on_import_changes_no_weight(tmp_path):
    def weights(imports):
        files = {
            "m.py": MIXER.format(imports=imports, steps=1),
            "mine.toml": f'mixer = "m.py:Shift"{BACKBONE}',
        }
        torch.manual_seed(1)
        return create_model(write(tmp_path, files), img_size=8).state_dict()

    torch.testing.assert_close(weights("import torch\ntorch.manual_seed(42)"), weights(""))


def test_a_run_keeps_its_source_survives_a_comment_and_runs_the_copy_only_when_asked(tmp_path):
    mark, out = tmp_path / "imported", tmp_path / "out"
    source = MIXER.format(imports="from helper import STEPS", steps="STEPS")
    files = {"m.py": source, "helper.py": f"STEPS = 1\nopen({str(mark)!r}, 'w').close()"}
    model = write(tmp_path, files | {"mine.toml": f'mixer = "m.py:Shift"{BACKBONE}'})
    run = ("run", TINY, "--models", model, "--set", "steps=1", "--out", out)
    succeed(*run)
    (folder,) = run_folders(out)
    assert {path.name: path.read_text() for path in (folder / "mixer").iterdir()} == files

    (tmp_path / "m.py").write_text(f'"""Why."""\n# A comment\n{source.replace("x.roll(", "x.roll(  ")}')
    assert "already finished" in succeed(*run, "--seeds", "0,1").err
    assert len({json.dumps(result["spec"]["model"]) for result in results(out)}) == 1
    dccbench.load_model(folder, model=model)

    (tmp_path / "helper.py").write_text("STEPS = 2")
    assert str(folder / "mixer") in refused("eval", folder, "--model", model, "--data", "digits")
    mark.unlink()
    for name in [name for name in sys.modules if name.startswith("dccbench_mixer_")]:
        del sys.modules[name]
    assert "RUN_FOLDER/mixer" in refused("eval", folder, "--data", "digits")
    assert len(dccbench.load_results(out).runs) == 2
    assert not mark.exists()
    scored = json.loads(succeed("eval", out, "--model", folder / "mixer", "--data", "digits", "--json").out)
    assert [each["top1"] for each in scored] == pytest.approx([result["top1"] for result in results(out)])
    assert mark.exists()

    (folder / "mixer" / "helper.py").write_text("STEPS = 2")
    assert "no longer the code" in refused("eval", folder, "--model", folder / "mixer", "--data", "digits")


def cell(text, **names):
    """Run code as a notebook does: in a namespace that cannot be imported, with its source in linecache."""
    file = f"<cell {hash(text)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    exec(compile(text, file, "exec"), namespace := {"__name__": "__main__", **names})
    return namespace["Shift"]


NOTEBOOK = MIXER.format(imports="def steps():\n    return int(STEPS[0])", steps="steps()")


def test_a_notebooks_class_is_known_by_what_it_computes():
    def reference(text=NOTEBOOK, steps=1, **more):
        return as_reference(cell(text, STEPS=torch.tensor([steps]), **more))

    documented = NOTEBOOK.replace("x):\n", 'x):\n        """Why."""\n        # How\n')
    assert reference() == reference(documented) == reference(f=object())
    assert len({reference(), reference(steps=2), reference(NOTEBOOK.replace(", 1))", ", 2))"))}) == 3
    assert rows_shifted(reference(steps=3)) == 3
    assert as_reference(partial(GlobalFilter, backend="fft")) != as_reference(partial(GlobalFilter))
    with pytest.raises(InputError, match="not an instance"):
        dccbench.run(TINY, models=[torch.nn.Sequential(torch.nn.Identity())])
    with pytest.raises(InputError, match="a file of its own"):
        as_reference(cell(NOTEBOOK, STEPS=(step for step in [1])))


@pytest.mark.parametrize("unpicklable", ["", "LOCK = (each for each in [])"])
def test_an_imported_class_is_built_as_it_was_passed(tmp_path, monkeypatch, unpicklable):
    source = MIXER.format(
        imports=f"import lab_steps\nLOCK = 0\n{unpicklable}",
        steps="LOCK and 0 or self.steps + lab_steps.MORE",
    )
    write(tmp_path, {"lab_mixer.py": f"{source}    steps = 1\n", "lab_steps.py": "MORE = 0"})
    monkeypatch.syspath_prepend(tmp_path)
    module, helper = (importlib.import_module(name) for name in ("lab_mixer", "lab_steps"))
    try:
        assert as_reference(module.Shift) == "lab_mixer:Shift"
        module.Shift.steps = 2
        if unpicklable:
            with pytest.raises(InputError, match="cannot be handed to another process"):
                as_reference(module.Shift)
            return
        assert rows_shifted(as_reference(module.Shift)) == 2
        module.Shift.steps, helper.MORE = 1, 2
        assert rows_shifted(as_reference(module.Shift)) == 3
        helper.MORE = 0
        assert as_reference(module.Shift) == "lab_mixer:Shift"
        write(tmp_path, {"lab_steps.py": "MORE = 3"})
        assert rows_shifted(as_reference(module.Shift)) == 1
    finally:
        del sys.modules["lab_mixer"], sys.modules["lab_steps"]


def test_a_notebooks_class_trains_in_the_suites_backbone_and_keeps_its_source(tmp_path):
    shift = cell(NOTEBOOK.replace("def steps():", "def steps():\n    STEPS[1:] = [0]"), STEPS=(steps := [1]))
    (folder,) = dccbench.run(TINY, models=[shift], out=tmp_path, **ONE_STEP).runs.folder
    (result,) = results(tmp_path)
    assert result["model"] == "Shift"
    assert result["spec"]["model"]["arguments"] == {"embed_dim": 64, "depth": 4, "patch_size": 4}
    kept = next(tmp_path.glob("runs/*/mixer/Shift.py")).read_text()
    assert "return self.f(x.roll(steps(), 1))" in kept
    assert "return int(STEPS[0])" in kept

    assert type(dccbench.load_model(folder, model=shift).blocks[0].mixer).__name__ == "Shift"
    # The caller's class was not run, and still reads the caller's variables.
    assert steps == [1]
    shift(1, (1, 1))(torch.ones(1, 1, 1, 1))
    assert steps == [1, 0]
    with pytest.raises(InputError, match="model=Shift"):
        dccbench.load_model(folder)
    assert dccbench.profile(shift, size=8).model.item() == "Shift"


@pytest.mark.slow
def test_a_notebooks_class_reaches_another_process_with_the_modules_that_it_uses(tmp_path, monkeypatch):
    write(tmp_path, {"my_steps.py": "def count():\n    return 3"})
    monkeypatch.syspath_prepend(tmp_path)
    spec = resolve_model(
        as_reference(cell(MIXER.format(imports="import my_steps", steps="my_steps.count()"))), 8
    )
    del sys.modules["my_steps"]
    job = "import pickle, sys; from tests.models.test_mixer_sources import *; "
    job += "print(rows_shifted(pickle.load(sys.stdin.buffer)))"
    done = subprocess.run(
        [sys.executable, "-c", job], input=pickle.dumps(spec), capture_output=True, cwd=ROOT
    )
    assert done.stdout.strip() == b"3", done.stderr
