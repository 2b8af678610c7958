"""Tell a user's mixers in a sweep from the bundled ones."""

from dccbench.records.scaling import PAPER_MIXERS, Mixer, Scaling
from dccbench.spec.model import load_model
from dccbench.spec.presets import bundled


def is_own(record: Scaling, mixer: Mixer) -> bool:
    """A user's model file may share a bundled model's name."""
    if mixer in PAPER_MIXERS:
        return False
    identity = record.subject(mixer).model.identity()
    image_size = record.settings.sides[0] * record.settings.network.patch_size
    return mixer not in bundled("model") or identity != load_model(mixer, image_size).identity()
