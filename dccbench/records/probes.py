"""What the audit measures besides counts. A copy is bundled, so that the report needs no torch."""

from dccbench.records.formats import Stored
from dccbench.spec.presets import presets_root


class Probes(Stored):
    FILE_NAME = "probes.json"

    # PVT-T for CIFAR-100, with positional embeddings built for 224 px.
    pvt_params_with_224_px_embeddings: int
    # A token grid's rows, and how many of them the squeeze's gradient reaches.
    rows: int
    rows_in_squeeze: int


def bundled_probes() -> Probes:
    path = presets_root() / "results" / Probes.FILE_NAME
    return Probes.parse(path.read_bytes(), path)
