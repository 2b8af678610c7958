"""Every claim, as one table."""

from collections.abc import Sequence
from dataclasses import asdict, fields

from dccbench.records.costs import ModelCost
from dccbench.records.probes import Probes
from dccbench.records.scaling import Scaling
from dccbench.report.audit.accuracy import accuracy_claims
from dccbench.report.audit.claim import Claim
from dccbench.report.audit.complexity import complexity_claims
from dccbench.report.audit.design import design_claims
from dccbench.report.stats.protocols import ProtocolRuns
from dccbench.report.tables.table import Table, text

NOTE = (
    "The paper leaves several choices open, and the models here are one reading of it. "
    "GMACs leave out FFTs and filter products, as the papers do. "
    "A count agrees when it rounds to the printed figure."
)


def audit_table(
    protocol_runs: ProtocolRuns, costs: Sequence[ModelCost], probes: Probes, sweep: Scaling | None
) -> Table:
    claims = [
        *design_claims(protocol_runs.paper, costs, probes),
        *complexity_claims(sweep),
        *accuracy_claims(protocol_runs),
    ]
    keys = [field.name for field in fields(Claim)]
    columns = [text(key.capitalize(), key) for key in keys]
    return Table("audit", "The paper's claims", keys, [asdict(claim) for claim in claims], columns, [NOTE])
