"""Sweeps whose costs follow known laws."""

import math
from itertools import product

from dccbench.records.formats import Code, Hardware
from dccbench.records.scaling import (
    MODES,
    SCOPES,
    Measurement,
    Network,
    Overrun,
    Scaling,
    Settings,
    Subject,
    SweepPoint,
    paper_subjects,
)

SIDES = (14, 20, 28, 40, 56, 80, 112, 160, 224)
# Milliseconds for N tokens. The Fourier mixers lose to attention on small grids.
LAWS = {
    "dcc": lambda n: 2e-3 * n * math.log(n),
    "global_filter": lambda n: 1.8e-3 * n * math.log(n),
    "attention": lambda n: 1e-5 * n**2,
    "attention_naive": lambda n: 3e-5 * n**2,
}


def settings(**changes):
    values = {"quick": False, "sides": SIDES, "batch": 2, "precision": "fp32", "memory_limit_mib": 4096}
    return Settings(**values | {"mixer_forward_time_limit_s": 120, "time_limit_s": 60} | changes)


def paper_model(mixer, network=None):
    return next(each.model for each in paper_subjects(network or Network()) if each.name == mixer)


def empty_sweep(*models, **changes):
    chosen = settings(**changes)
    return Scaling(
        command=("dccbench", "scaling"),
        code=Code(version="0", source_sha256="0"),
        libraries={"torch": "2.9"},
        hardware=Hardware(device="cpu", name="Made-up CPU", ranks=1, threads=2, platform="Linux"),
        settings=chosen,
        subjects=(*paper_subjects(chosen.network), *(Subject(model=model) for model in models)),
    )


def measurement(ms, mib=1.0):
    return Measurement(median_ms=ms, q1_ms=0.9 * ms, q3_ms=1.1 * ms, samples=5, peak_mib=mib)


def made_up_sweep(backend=lambda tokens: "fft", sides=SIDES, **laws):
    """Naive attention runs out of memory from 12,544 tokens on."""
    record, points = empty_sweep(sides=sides), []
    laws = LAWS | laws
    laws["dcc_fft"] = lambda n: 1.5 * laws["dcc"](n)
    curves = [(scope, mixer) for scope in SCOPES for mixer in record.mixers(scope)]
    for (scope, mixer), mode, side in product(curves, MODES, sides):
        tokens = side**2
        factor = (12 if scope == "model" else 1) * (1 if mode == "forward" else 3)
        if mixer == "attention_naive" and tokens >= 12_544:
            basis = "observed" if tokens == 12_544 else "smaller_size_failed"
            outcome = {"overrun": Overrun(limit="out_of_memory", basis=basis)}
        else:
            mib = 3e-5 * tokens**2 if mixer == "attention_naive" else 6e-3 * tokens
            outcome = {
                "measured": measurement(factor * laws[mixer](tokens), factor * mib),
                "backend": "" if mixer.startswith("attention") else backend(tokens),
            }
        macs = tokens * (tokens if mixer.startswith("attention") else side)
        points.append(SweepPoint(mixer=mixer, scope=scope, mode=mode, tokens=tokens, macs=macs, **outcome))
    return record.model_copy(update={"points": tuple(points)})
