"""The rows of `Frames.arms`: each model at each point of its study, and what it is called."""

import logging
import re
from collections.abc import Iterator, Sequence

from dccbench.records.costs import ModelCost
from dccbench.records.folder import StoredRun
from dccbench.records.formats import Cost, Result
from dccbench.records.migrations import is_bundled
from dccbench.report.marks import Symbol, marks_on
from dccbench.report.reading import ListedArm
from dccbench.report.rows import Row, grouped
from dccbench.report.words import differing, hardware_text, key_text, listed, values_text
from dccbench.spec.axes import budget_part
from dccbench.spec.files import digest
from dccbench.spec.model import ModelSpec
from dccbench.spec.presets import bundled
from dccbench.spec.run import RunSpec
from dccbench.spec.study import Point

# Models that differ in nothing else are sizes of one model.
SIZE_KEYS = ("embed_dim", "depth", "num_heads", "mlp_ratio", "patch_size", "image_size")
# With this many times the parameters, a model is of another size, and not merely matched to another count.
LARGER = 1.5

log = logging.getLogger(__name__)


def spans_sizes(params: Sequence[int]) -> bool:
    return max(params) >= LARGER * min(params)


def arm_rows(listings: Sequence[ListedArm], study_seeds: set[int]) -> Iterator[Row]:
    """Return one for each precision, since "auto" can resolve differently from one machine to the next."""
    runs = {run.folder: run for each in listings for run in each.runs}
    finished: dict[str, dict[int, StoredRun]] = {}
    for run in sorted(runs.values(), key=lambda run: run.spec.seed):
        if run.result and finished.setdefault(run.result.precision, {}).setdefault(run.spec.seed, run) != run:
            log.warning("%s repeats a seed from other starting weights, and is left out.", run.folder)
    unfinished = sorted((run for run in runs.values() if not run.result), key=lambda run: run.spec.seed)
    missing = study_seeds - {run.spec.seed for run in runs.values()}
    for precision in sorted(finished) or [""]:
        yield _row(listings, list(finished.get(precision, {}).values()), unfinished) | {
            "precision": precision or None,
            "missing_seeds": missing,
            "missing": len(missing),
        }


def network_values(model: ModelSpec) -> Point:
    return model.arguments | (model.user_code.arguments if model.user_code else {})


def cost_cells(cost: Result | Cost | ModelCost | None) -> Row:
    return {
        "params": cost and cost.params,
        "gmacs": cost and cost.macs / 1e9,
        "gmacs_without_fft": cost and cost.macs_without_fft / 1e9,
        "macs_note": cost and cost.macs_note,
    }


def split_point(arm: Row) -> Row:
    """Return its point of the grid in words: the keys that make its `size`, and the `rest`."""
    sizes = (*SIZE_KEYS, arm["spec"].model.width_argument)
    size = {key: value for key, value in arm["point"].items() if key in sizes}
    rest = {key: value for key, value in arm["point"].items() if key not in sizes}
    # Under `match`, the grid's width is only that of the model which the others are matched to.
    where = "matched at " * bool(size and arm["listing"].record.rule.match)
    return {"size": where + values_text(size), "rest": values_text(rest)}


def name_arms(arms: Sequence[Row]) -> None:
    """Add what one study's arms are called, and their marks. Namesakes are told apart, and no others."""
    namesakes, same_label = grouped(arms, "name", "point_text"), grouped(arms, "label", "point_text")
    for arm in arms:
        has_namesake = len({other["network"] for other in namesakes[arm["name"], arm["point_text"]]}) > 1
        arm["model"] = arm["name"] + f" ({arm['network'][:6]})" * (has_namesake and not arm["is_bundled"])
        arm["title"] = arm["label"] + _title_suffix(arm, same_label[arm["label"], arm["point_text"]])
        arm["full_title"] = listed([arm["title"], values_text(arm["trained_point"])])
        details = {
            Symbol.EDGE: listed(map(key_text, arm["listing"].choice.edges)),
            Symbol.FAILED: "failed" * bool(arm["failed_seeds"]),
            Symbol.REGULARISED: arm["regularisation"],
            Symbol.PUBLISHED: (arm["hardware"] or "not recorded") * arm["published"],
        }
        arm["arm_marks"] = marks_on(arm["full_title"], details) if arm["finished_runs"] else ()
        arm["count_marks"] = marks_on(arm["full_title"], {Symbol.COUNT: arm["macs_note"]})


def _row(listings: Sequence[ListedArm], finished: list[StoredRun], unfinished: list[StoredRun]) -> Row:
    first = listings[0]
    arm, rule, model = first.arm, first.record.rule, first.arm.model
    chosen = first.choice.setting.values if first.choice.setting else {}
    if runs := [*finished, *unfinished]:
        spec = runs[0].spec.model_copy(update={"model": model})
    else:
        budget = rule.budget.at(budget_part(arm.values | chosen), first.study)
        spec = RunSpec(suite=first.record.suite, model=model, seed=0, budget=budget, data=rule.data)
    results = [run.result for run in finished if run.result]
    # An arm that is yet to be launched has not been matched.
    is_matched = rule.match and arm.cost
    width = {
        key: value for key, value in model.arguments.items() if is_matched and key == model.width_argument
    }
    is_unchanged = not (rule.grid or rule.match or arm.is_custom)
    return {
        "listing": first,
        "listings": listings,
        "spec": spec,
        "name": model.name,
        "label": model.label,
        "network": digest(model.identity()),
        "family": _family(model),
        "budget": spec.budget_id if runs else None,
        # The grid's point, which pairs it with other arms. `match` may have trained another width.
        "point": arm.values,
        "point_text": values_text(arm.values),
        "trained_point": {key: width.get(key, value) for key, value in arm.values.items()},
        "chosen_values": chosen,
        "settled_values": arm.values | chosen | width,
        "at_edge": ", ".join(first.choice.edges),
        "is_custom": arm.is_custom,
        "is_bundled": is_bundled(spec),
        "was_bundled": is_unchanged and any(each.record.as_bundled for each in listings),
        "published": first.is_published,
        "is_borrowed": first.is_borrowed,
        "finished_runs": finished,
        "unfinished_runs": unfinished,
        "failed_seeds": {run.spec.seed for run in unfinished if run.failure},
        **cost_cells(results[0] if results else arm.cost),
        "match_gap": _match_gap(first),
        "regularisation": listed(
            sorted({kind for each in results for kind in each.own_regularisation or ()})
        ),
        "hardware": " and ".join(sorted({hardware_text(x.hardware) for r in results for x in r.launches})),
    }


def _match_gap(listed_arm: ListedArm) -> float | None:
    """Return how far its count lies from the one that `match` aimed for, in percent of that."""
    match, arm = listed_arm.record.rule.match, listed_arm.arm
    return (
        100 * (getattr(arm.cost, match.quantity) / arm.match_count - 1) if match and arm.match_count else None
    )


def _family(model: ModelSpec) -> str:
    """Return what is equal for the sizes of one model: a bundled name without its size, or its structure."""
    if model.name in bundled("model") and not model.user_code:
        return re.sub(r"_(nano|ti)(?=_|$)", "", model.name)
    sizes = (*SIZE_KEYS, model.width_argument)
    rest = {key: value for key, value in sorted(network_values(model).items()) if key not in sizes}
    return listed([model.architecture, model.user_code.name if model.user_code else None, values_text(rest)])


def _title_suffix(arm: Row, same_label: Sequence[Row]) -> str:
    if not (others := [other for other in same_label if other["network"] != arm["network"]]):
        return ""
    if all(other["name"] != arm["name"] for other in others):
        return "" if arm["is_bundled"] or arm["name"] == arm["label"] else f" ({arm['name']})"
    own, *theirs = values = [network_values(each["spec"].model) for each in (arm, *others)]
    version = 1 + sum(other["network"] < arm["network"] for other in others)
    arguments = "" if own in theirs else values_text(differing(values)[0])
    return f" ({arguments or f'version {version}'})"
