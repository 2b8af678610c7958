"""Which copies of ImageNet count as the standard one."""

import pytest

from dccbench.data.classes import imagenet_names, numbered
from dccbench.spec.paper import load_paper
from dccbench.spec.run import DataSpec

STANDARD = load_paper().protocols["imagenet"].data


def imagenet(**changes):
    facts = {
        "classes": tuple(imagenet_names()),
        "train_images": 1_281_167,
        "held_out_images": 50_000,
        "train_bytes": 147_000_000_000,
        "held_out_bytes": 6_700_000_000,
        "held_out_balanced": True,
    }
    return DataSpec(name="any", layout="any", fingerprint="any", **facts | changes)


def test_a_complete_copy_matches():
    assert STANDARD.matches(imagenet())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"train_images": 1_281_166}, "1,281,166 training images, not 1,281,167"),
        ({"classes": numbered(100)}, "100 classes"),
        ({"classes": numbered(1000)}, "WordNet ids"),
        ({"resized_to": 2048}, "resized to 2048 px"),
        ({"train_bytes": 40_000_000_000}, "training files take 40.00 GB"),
        ({"held_out_bytes": None}, "held-out files"),
        ({"held_out_balanced": False}, "numbers of held-out images"),
    ],
)
def test_a_subset_or_an_altered_copy_does_not(changes, reason):
    assert not STANDARD.matches(imagenet(**changes))
    assert reason in STANDARD.differences(imagenet(**changes))[0]
