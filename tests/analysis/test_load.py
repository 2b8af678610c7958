import shutil

import pytest
import timm
import torch

from dccbench.analysis.load import load_model
from dccbench.data.batches import HeldOutBatches, Preprocessing
from dccbench.data.dataset import open_held_out
from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.records.correct import Correct
from dccbench.records.formats import Result
from tests.support import TINY, refused

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["dccnet", "deit"])
def test_timms_transform_reproduces_the_runs_pixels_and_score(trained, name):
    random_state = torch.get_rng_state()
    model = load_model(trained[name])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(module.training for module in model.modules())
    assert model.pretrained_cfg["label_names"] == list("0123456789")

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    split = open_held_out(str(trained["data"])).held_out
    inputs = torch.stack([transform(split.image(index)) for index in range(len(split))])
    own = Preprocessing.of(Result.read(trained[name]).spec.budget)
    ((scored_on, labels),) = HeldOutBatches(split, own, torch.device("cpu"), 0).share(100, 0, 1)
    torch.testing.assert_close(inputs, scored_on, atol=1e-6, rtol=0)
    assert (model(inputs).argmax(1) == labels).tolist() == Correct.read(trained[name]).flags().tolist()


def test_another_folder_or_model_file_is_refused(trained):
    with pytest.raises(InputError, match="not a finished run"):
        load_model(trained["out"])
    with pytest.raises(InputError, match="not the model that"):
        load_model(trained["gfnet"], "gfnet_nano_res2")


def test_a_runs_weights_are_refused_as_another_network_with_the_same_shapes(trained, tmp_path):
    file, message = (
        trained["gfnet"] / "weights.safetensors",
        "trained as gfnet_nano, which is not gfnet_nano_res2",
    )
    (link := tmp_path / "best.safetensors").symlink_to(file)
    assert message in refused("eval", "gfnet_nano_res2", "--checkpoint", link, "--data", "digits")
    assert message in refused("run", TINY, "--models", "gfnet_nano_res2", "--init", file, "--out", tmp_path)
    with pytest.raises(InputError, match=message):
        create_model("gfnet_nano_res2", img_size=12, checkpoint=file)
    create_model("gfnet_nano_res2", img_size=12, checkpoint=shutil.copy(file, tmp_path))


def test_the_same_network_may_be_named_in_another_way(trained):
    gfnet, deit = (trained[name] / "weights.safetensors" for name in ("gfnet", "deit"))
    create_model("gfnet_nano_res2", img_size=12, checkpoint=gfnet, residuals=1, drop_path_rate=0.1)
    narrowed = {"img_size": 12, "checkpoint": deit, "embed_dim": 64, "depth": 4, "patch_size": 4}
    create_model("deit_ti", **narrowed)
    with pytest.raises(InputError, match="trained as deit_nano"):
        create_model("deit_ti", **narrowed, num_heads=2)
