"""Every claim, as one table with what matters first."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from dccbench.records.costs import ModelCost
from dccbench.records.probes import Probes
from dccbench.records.scaling import Scaling
from dccbench.report.audit.accuracy import accuracy_claims
from dccbench.report.audit.claim import Claim
from dccbench.report.audit.complexity import complexity_claims
from dccbench.report.audit.design import design_claims
from dccbench.report.protocols import Protocols
from dccbench.report.rows import Row
from dccbench.report.tables.table import Column, Format, Table

NOTE = (
    "The paper leaves several choices open, and the models here are one reading of it. "
    "GMACs include FFTs and filter products. The papers' GFLOPs do not, so they are checked "
    "against GMACs without FFTs. "
    "A count agrees when it rounds to the printed figure."
)
# By verdict and weight, in the order in which they are shown.
_PARTS = {
    ("differs", "major"): "What matters most",
    ("differs", ""): "Other differences",
    ("differs", "rounding"): "Last-digit rounding",
    ("agrees", ""): "Agrees",
    ("not measured", ""): "Not measured",
}


def audit_table(
    protocols: Protocols, costs: Sequence[ModelCost], probes: Probes, sweep: Scaling | None
) -> Table:
    claims = [
        *design_claims(protocols.paper, costs, probes),
        *complexity_claims(sweep),
        *accuracy_claims(protocols),
    ]
    claims.sort(key=_place)
    shown = [
        *(Column(key, heading=key.capitalize()) for key in ("claim", "paper", "measured")),
        Column("verdict", heading="Verdict", show=_show_verdict),
        Column("note", heading="Note"),
    ]
    stored = [*shown, Column("weight"), Column("finding")]
    return Table("audit", "The paper's claims", [asdict(claim) for claim in claims], stored, shown, [NOTE])


def audit_parts(audit: Table) -> list[Table]:
    parts = (
        replace(
            audit,
            name=f"audit-{title.lower().replace(' ', '-')}",
            title=title,
            rows=[row for row in audit.rows if (row["verdict"], row["weight"]) == kind],
            notes=(),
        )
        for kind, title in _PARTS.items()
    )
    return [part for part in parts if part.rows]


def _place(claim: Claim) -> tuple[int, bool]:
    """Within what matters most, Table 2's claims stay together."""
    return list(_PARTS).index((claim.verdict, claim.weight)), not claim.is_about_table_2


def _show_verdict(row: Row, _: Format) -> str:
    return "last digit only" if row["weight"] == "rounding" else str(row["verdict"])
