import shutil

import pytest

from tests.support import TINY, run_folders, succeed


@pytest.fixture(scope="session")
def trained(tmp_path_factory, digit_folders):
    """Three finished runs by their model's first word, with preprocessing that is nobody's default."""
    out = tmp_path_factory.mktemp("trained")
    data = shutil.copytree(digit_folders, out / "data")
    budget = ["image_size=12", "eval_crop=0.8", "mean=[0.2, 0.3, 0.4]", "std=[0.5, 0.4, 0.3]"]
    budget += ["batch_size=32", "steps=12", "randaugment_ops=0", "flip=0", "mixup=0", "cutmix=0"]
    models = "dccnet_nano,deit_nano,gfnet_nano"
    settings = [f"--set={setting}" for setting in budget]
    succeed("run", TINY, "--data", data, "--out", out, "--seeds", 0, "--models", models, *settings)
    return {folder.name.partition("_")[0]: folder for folder in run_folders(out)} | {"out": out, "data": data}
