"""The answer that a sweep gives to whether the cost is O(N log N)."""

from dccbench.records.scaling import RIVAL, Mixer, Scaling
from dccbench.report.scaling.curves import fit_curve, race
from dccbench.report.scaling.own import is_own
from dccbench.report.scaling.words import figure_text, race_text, sizes_text

QUESTION = "Is the cost O(N log N)?"


def growth_answer(record: Scaling) -> str:
    """Of DCC by FFT, as the paper computes it. The audit judges the same fit."""
    own, rival = (fit_curve(record, mixer, "mixer", "forward", "time") for mixer in ("dcc_fft", RIVAL))
    if not own:
        return "Not measured: too few sizes were timed."
    verdict = {True: "Yes, as far as timings can tell.", False: "No.", None: "These timings cannot tell."}
    beside = f", and {rival.growth.exponent:.2f} for attention" if rival else ""
    device = "CPU" if record.hardware.device == "cpu" else "GPU"
    return (
        f"{verdict[own.growth.is_subquadratic]} On a {device}, time grows with the tokens to the power "
        f"{own.growth.exponent:.2f} for DCCNet's mixer (by FFT){beside}."
    )


def speed_answers(record: Scaling) -> list[str]:
    """The user's mixers come first. The other bundled ones are left to the detail."""
    own = [mixer for mixer in record.mixers() if is_own(record, mixer)]
    return [said for mixer in (*own, "dcc") if (said := _speed(record, mixer))]


def _speed(record: Scaling, mixer: Mixer) -> str:
    if not (result := race(record, mixer, "mixer", "forward")):
        return ""
    return (
        f"Against fused attention, from {sizes_text(result.tokens)} tokens, {record.label(mixer)} is "
        f"{race_text(result)}. At the largest, it runs at {figure_text(result.speedups[-1])} times the speed."
    )
