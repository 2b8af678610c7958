"""Each arm's mean and each contrast's difference, on every test set alike."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from dccbench.report.contrasts import margin_of, pair
from dccbench.report.frames import HELD_OUT, METRICS, OUTCOMES, Frames
from dccbench.report.inference import judge, sampling_margin, with_intervals
from dccbench.report.marks import Symbol, marks_on, unlike
from dccbench.report.rows import Row, frame_of, grouped, rows_of


def summarise(frames: Frames, *, by_suite: bool = False) -> list[Row]:
    """Return a row for each test set and arm. `by_suite` splits an arm among the suites that ran it."""
    keys = ["arm", "suite"] if by_suite else ["arm"]
    arms = frames.arms.assign(suite=frames.arms["suites"]).explode("suite") if by_suite else frames.arms
    members = frames.members.drop_duplicates([*keys, "run"])[[*keys, "run", "seed", *OUTCOMES]]
    scored = members.merge(frames.scores, on="run").sort_values("seed", kind="stable")
    by_test_set = scored.groupby([*keys, "scored_on"])
    parts = [
        members.groupby(keys)[list(OUTCOMES)].sum(),
        by_test_set.size().rename("seeds").to_frame(),
        by_test_set[[*METRICS, "held_out_top1"]].mean(),
        by_test_set[list(METRICS)].std().add_suffix("_std"),
    ]
    means = frames.test_sets.merge(arms.astype({"suite": object}), on="key")
    for part in parts:
        means = means.merge(part.reset_index().astype(dict.fromkeys(part.index.names, object)), how="left")
    means[["seeds", *OUTCOMES]] = means[["seeds", *OUTCOMES]].astype(float).fillna(0).astype(int)
    means = with_intervals(means, "top1", "top1_std")
    means[["low", "high"]] = means[["low", "high"]].clip(0, 100)
    scores = grouped(rows_of(scored), *keys, "scored_on")
    rows = rows_of(means)
    for row in rows:
        row["scores"] = own = scores[*(row[key] for key in keys), row["scored_on"]]
        row["unlike"] = unlike([own])
        subject = row["full_title"] + (f" on {row['test_set']}" if row["test_set"] else "")
        row["marks"] = (*marks_on(subject, {Symbol.UNLIKE: row["unlike"]}), *row["arm_marks"])
        row["test_set_margin"] = _test_set_margin([(own, 1)]) if row["scored_on"] != HELD_OUT else None
    return rows


def compare(frames: Frames, contrasts: Sequence[Row]) -> list[Row]:
    """Return a row for each test set and contrast, paired by seed and judged within its study."""
    asked = frames.test_sets.merge(frame_of(contrasts, "key", "terms", "margin"), on="key")
    compared, paired = _differences(frames, asked)
    scores, rows = grouped(rows_of(paired), "number", "arm"), rows_of(compared)
    scored = grouped(rows_of(frames.members[["arm", "run", "seed"]].merge(frames.scores)), "arm", "scored_on")
    for row in rows:
        arms = [arm for arm, _ in row["terms"]]
        sides = [(scores[row["number"], arm["arm"]], weight) for arm, weight in row["terms"]]
        row["test_set_margin"] = _test_set_margin(sides)
        row["unlike"] = unlike([own for own, _ in sides])
        marks = [*marks_on(row["comparison"], {Symbol.UNLIKE: row["unlike"]})]
        row["marks"] = [*marks, *(mark for arm in arms for mark in arm["arm_marks"])] if row["seeds"] else []
        row["count_marks"] = [mark for arm in arms for mark in arm["count_marks"]]
        has = [{each["seed"] for each in scored[arm["arm"], row["scored_on"]]} for arm in arms]
        row["absent"] = "; ".join(_absent(arms, has))
    return rows


def best_arms(frames: Frames, means: Sequence[Row], compared: Sequence[Row]) -> dict[tuple[int, str], bool]:
    """Return, by arm and test set, whether a mean that has rivals is separably above all in its study.

    The pairs that the study did not ask for join its adjustment.
    """
    asked, margins = grouped(compared, "key", "scored_on"), {s.key: margin_of(s) for s in frames.studies}
    rows, is_best = list[Row](), dict[tuple[int, str], bool]()
    for place, scored in grouped((row for row in means if row["seeds"]), "key", "scored_on").items():
        first = max(scored, key=lambda row: row["top1"])
        is_best |= {(row["arm"], row["scored_on"]): False for row in scored if scored[1:]}
        own = {row["identity"]: row | {"contender": None} for row in asked[place]}
        for rival in (row for row in scored if row is not first and not first["failed_seeds"]):
            duel = pair("", first, rival, margins[first["key"]])
            margin = own.get(duel["identity"], duel)["margin"]
            own[duel["identity"]] = first | duel | {"margin": margin, "contender": (first["arm"], place[1])}
        rows += own.values()
    keys = ("key", "scored_on", "evaluated", "terms", "margin", "contender")
    judged, _ = _differences(frames, frame_of([{key: row[key] for key in keys} for row in rows], *keys))
    duels = grouped((row for row in rows_of(judged) if row["contender"]), "contender")
    return is_best | {
        arm: {row["adjusted_verdict"] for row in own} == {"better"} for arm, own in duels.items()
    }


def _differences(frames: Frames, contrasts: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the contrasts, numbered and judged, and the scores of the seeds that all of their arms have."""
    contrasts = contrasts.reset_index(drop=True).rename_axis("number").reset_index()
    terms = [
        {"number": number, "scored_on": scored_on, "arm": arm["arm"], "weight": weight, "sides": len(own)}
        for number, scored_on, own in contrasts[["number", "scored_on", "terms"]].itertuples(index=False)
        for arm, weight in own
    ]
    members = frames.members[["arm", "run", "seed"]].drop_duplicates()
    scored = (
        frame_of(terms, "number", "scored_on", "arm", "weight", "sides").merge(members).merge(frames.scores)
    )
    scored = scored.astype({"number": int, "weight": float}).sort_values("seed", kind="stable")
    paired = scored[scored.groupby(["number", "seed"])["arm"].transform("size") == scored["sides"]]
    by_seed = (paired["weight"] * paired["top1"]).groupby([paired["number"], paired["seed"]]).sum()
    # Sums that cancel leave a rounding error, whose sign would show.
    differences = (by_seed.round(12) + 0).groupby("number")
    found = differences.agg(difference="mean", std="std", seeds="size", by_seed=list)
    compared = contrasts.join(found, on="number").fillna({"seeds": 0}).astype({"seeds": int})
    family = compared["key"] + " " + compared["scored_on"]
    return judge(with_intervals(compared, "difference", "std"), family), paired


def _test_set_margin(sides: Sequence[tuple[Sequence[Row], float]]) -> float | None:
    """Return the margin of the weighted sum over images, if every run kept which ones it got right."""
    weighted = [(100 * weight / len(side), row["correct"]) for side, weight in sides for row in side]
    if not weighted or not all(correct for _, correct in weighted):
        return None
    return sampling_margin(np.sum([weight * correct.flags() for weight, correct in weighted], axis=0))


def _absent(arms: Sequence[Row], scored_seeds: Iterable[set[int]]) -> Iterator[str]:
    """Return each run that would have made one more pair, and why it does not."""
    seeds = [
        {
            "not scored": {run.spec.seed for run in arm["finished_runs"]},
            "failed": arm["failed_seeds"],
            "unfinished": {run.spec.seed for run in arm["unfinished_runs"]},
            "missing": arm["missing_seeds"],
        }
        for arm in arms
    ]
    wanted = {seed for own in seeds for known in own.values() for seed in known}
    for arm, own, scored in zip(arms, seeds, scored_seeds, strict=True):
        lacking = wanted - scored
        for why, known in (own | {"missing": wanted}).items():
            if found := sorted(lacking & known):
                yield f"{arm['full_title']} seed{'s' * (len(found) > 1)} {', '.join(map(str, found))} {why}"
            lacking -= known
