"""The measurements behind the audit. report/audit/ gives the verdicts."""

import torch

from dccbench.cost.count import profile_model
from dccbench.models import create_model
from dccbench.records.costs import ModelCost
from dccbench.records.probes import Probes
from dccbench.spec.model import load_model
from dccbench.spec.paper import TABLE_2_SIZES, Paper


def count_printed_rows(paper: Paper) -> list[ModelCost]:
    wanted = {
        (row.model, size, paper.protocols[row.suite].data.classes)
        for table in paper.tables
        for row in table.rows
        if not row.added
        for size in (TABLE_2_SIZES if table.number == 2 else [row.image_size])
    }
    return [profile_model(load_model(model, size), size, classes) for model, size, classes in sorted(wanted)]


def probe() -> Probes:
    # Differentiate the definition itself, since the mixer's code already relies on this finding.
    def squeeze(x: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(torch.fft.rfft2(x, norm="ortho").mean())

    influence = torch.func.jacrev(squeeze)(torch.zeros(14, 14, dtype=torch.float64)).abs().amax(dim=(0, 2))
    pvt = create_model("pvt_t", img_size=32, num_classes=100, table_size=224)
    return Probes(
        pvt_params_with_224_px_embeddings=sum(parameter.numel() for parameter in pvt.parameters()),
        rows=len(influence),
        rows_in_squeeze=int((influence > 1e-9 * influence.max()).sum()),
    )
