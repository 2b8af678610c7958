"""Claims about how time grows, judged by a scaling sweep."""

from collections.abc import Iterator

from dccbench.records.scaling import RIVAL, SCOPES, Mixer, Scaling, Scope
from dccbench.report.audit.claim import Claim, ClaimVerdict, verdict_of
from dccbench.report.scaling.curves import fit_curve, race
from dccbench.report.scaling.words import (
    SCOPE_NAMES,
    conditions_text,
    exponent_text,
    figure_text,
    race_text,
    sizes_text,
)


def complexity_claims(sweep: Scaling | None) -> Iterator[Claim]:
    yield _growth(sweep, "dcc_fft", "mixer")
    yield _growth(sweep, "dcc", "model")
    yield _growth_against_attention(sweep)
    for scope in SCOPES:
        yield _speed_against_attention(sweep, scope)


def _unswept(claim: str, paper: str, sweep: Scaling | None) -> Claim:
    note = "the sweep timed DCC at too few sizes" if sweep else "`dccbench scaling` measures this"
    return Claim(claim, paper, "", "not measured", note)


def _growth(sweep: Scaling | None, mixer: Mixer, scope: Scope) -> Claim:
    claim, paper = f"DCC's forward time grows as N log N, not N² ({SCOPE_NAMES[scope]})", "O(N log N)"
    if not sweep or not (fit := fit_curve(sweep, mixer, scope, "forward", "time")):
        return _unswept(claim, paper, sweep)
    measured = f"exponent {exponent_text(fit)}"
    note = f"{sizes_text(fit.tokens)} tokens; back end {' and '.join(fit.backends)}; {conditions_text(sweep)}"
    if (holds := fit.is_subquadratic) is None:
        return Claim(claim, paper, measured, "not measured", f"the interval is too wide to tell; {note}")
    return Claim(claim, paper, measured, verdict_of(holds), note)


def _growth_against_attention(sweep: Scaling | None) -> Claim:
    claim, paper = "DCC's forward time grows more slowly than fused attention's", "N log N against N²"
    own, rival = (
        sweep and fit_curve(sweep, mixer, "mixer", "forward", "time") for mixer in ("dcc_fft", RIVAL)
    )
    if not (sweep and own and rival):
        return _unswept(claim, paper, sweep)
    measured = f"exponents {own.exponent:.2f} and {rival.exponent:.2f}"
    note = f"mixers alone, DCC by FFT: {exponent_text(own)} against {exponent_text(rival)}"
    if own.high >= rival.low and rival.high >= own.low:
        return Claim(claim, paper, measured, "not measured", f"the intervals overlap; {note}")
    return Claim(claim, paper, measured, verdict_of(own.high < rival.low), note)


def _speed_against_attention(sweep: Scaling | None, scope: Scope) -> Claim:
    claim = f"DCC is faster than fused attention at the largest size timed ({SCOPE_NAMES[scope]})"
    paper = "lower cost"
    if not sweep or not (result := race(sweep, "dcc", scope, "forward")):
        return _unswept(claim, paper, sweep)
    measured = f"{figure_text(result.speedups[-1])} times at {result.tokens[-1]:,} tokens"
    verdict: ClaimVerdict = "not measured" if result.level[-1] else verdict_of(result.speedups[-1] > 1)
    return Claim(claim, paper, measured, verdict, f"forward pass: {race_text(result)}")
