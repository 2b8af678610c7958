import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file

from dccbench.analysis import load
from dccbench.data.batches import HeldOutBatches
from dccbench.data.classes import imagenet_names
from dccbench.data.dataset import open_held_out
from dccbench.errors import InputError
from dccbench.models import create_model
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, made_up, write
from tests.support import TINY, needs_shared, refused, results, run_folders, succeed

RESNET = "resnet18.a1_in1k"


def scored(*arguments):
    return json.loads(succeed("eval", *arguments, "--json").out)


@pytest.fixture(scope="module")
def resnet():
    try:
        return load.from_pretrained(RESNET)
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"needs a download: {error}")


@needs_shared
def test_pretrained_agrees_with_timms_pipeline_on_every_image(tmp_path, resnet):
    pictures = Pictures([], layouts.real_photos())
    roots = [layout(tmp_path / layout.__name__, pictures) for layout in (layouts.folders, layouts.kaggle)]
    model = timm.create_model(RESNET, pretrained=True).eval()
    class_map = write(tmp_path / "classes.txt", "\n".join(imagenet_names()))
    theirs = timm.data.create_dataset("", str(roots[0]), "val", class_map=str(class_map))
    theirs.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs, targets = next(iter(torch.utils.data.DataLoader(theirs, batch_size=100)))
    with torch.no_grad():
        best = model(inputs).topk(5).indices
    hits = best == targets[:, None]

    for root in roots:
        batches = HeldOutBatches(
            open_held_out(str(root)).held_out, resnet.preprocessing, torch.device("cpu"), 0
        )
        ((ours, _),) = batches.share(100, 0, 1)
        # One image a class, so both are in class order.
        torch.testing.assert_close(ours, inputs[targets.argsort()], atol=1e-6, rtol=0)
        result = scored(RESNET, "--pretrained", "--data", root)
        assert (result["top1"], result["top5"], result["evaluated"]) == (hits[:, 0].sum(), hits.sum(), 100)
    with torch.no_grad():
        assert torch.equal(resnet.model.eval()(ours).topk(5).indices, best[targets.argsort()])


@pytest.fixture(scope="module")
def says_crane(tmp_path_factory):
    """A 1000-way network whose first choice is always the second crane, and whose second is tench."""
    model = create_model("dccnet_nano", img_size=8)
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias.copy_(-torch.arange(1000.0))[517] = 1
    path = tmp_path_factory.mktemp("weights") / "crane.safetensors"
    save_file(model.state_dict(), path)
    return "dccnet_nano", "--checkpoint", path, "--size", 8


@pytest.mark.parametrize("layout", layouts.IMAGENET_LAYOUTS)
def test_a_subset_scores_against_a_1000_way_head_in_every_layout(tmp_path, says_crane, layout):
    result = scored(*says_crane, "--data", layout(tmp_path, made_up(val=10)))
    assert (result["top1"], result["top5"], result["evaluated"]) == (40, 70, 10)


def test_classes_that_the_head_lacks_are_refused(tmp_path, says_crane):
    root = layouts.folders(tmp_path, made_up((IDS[0], "n09999999")))
    assert "lack 'n09999999'" in refused("eval", *says_crane, "--data", root)
    assert "10 classes are not the 1000" in refused("eval", *says_crane, "--data", "digits")


@pytest.mark.parametrize(
    ("name", "share", "mean"), [("pit_ti", 0.9, 0.485), ("gmlp_ti", 0.875, 0.5), ("gfnet_ti", 0.875, 0.485)]
)
def test_a_checkpoint_gets_its_baselines_own_preprocessing(tmp_path, name, share, mean):
    save_file(create_model(name).state_dict(), tmp_path / "w.safetensors")
    root = layouts.folders(tmp_path / "data", made_up(val=1))
    used = scored(name, "--checkpoint", tmp_path / "w.safetensors", "--data", root)["preprocessing"]
    assert (used["input_size"], used["crop_share"], used["mean"][0]) == ([224, 224], share, mean)


def test_a_run_scores_as_it_did_in_training_and_by_class_name(tmp_path, digit_folders):
    succeed("run", TINY, "--data", digit_folders, "--out", tmp_path, "--seeds", 0, "--models", "dccnet_nano")
    (run,), (result,) = run_folders(tmp_path), results(tmp_path)
    again = scored(run, "--data", digit_folders)
    assert [again[key] for key in ("top1", "top5", "evaluated")] == [result["top1"], result["top5"], 45]
    as_checkpoint = scored(
        "dccnet_nano", "--checkpoint", run / "weights.safetensors", "--data", digit_folders
    )
    assert as_checkpoint["preprocessing"] == again["preprocessing"]

    hits = 0
    for part, classes in (("odd", "13579"), ("even", "02468")):
        for name in classes:
            shutil.copytree(digit_folders / "val" / name, tmp_path / part / "val" / name)
        subset = scored(run, "--data", tmp_path / part)
        hits += subset["top5"] * subset["evaluated"]
    assert hits == pytest.approx(result["top5"] * 45)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "add --pretrained or --checkpoint"),
        (["--pretrained", "--checkpoint", "x.pth"], "either"),
        (["--pretrained", "--size", "32"], "--size goes with --checkpoint"),
        (["--checkpoint", "absent.pth"], "absent.pth"),
    ],
)
def test_mistaken_arguments(arguments, message):
    assert message in refused("eval", "deit_ti", "--data", "digits", *arguments)
