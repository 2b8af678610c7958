"""What the files of older releases lack, worked out from what they do hold. Nothing is written back."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from dccbench.records.curve import CurvePoint, read_curve
from dccbench.records.folder import WEIGHTS, StoredRun, read_metrics
from dccbench.records.formats import Cost
from dccbench.records.study import Arm, Rule, Setting, StudyRecord
from dccbench.spec.files import digest
from dccbench.spec.model import load_model
from dccbench.spec.presets import bundled
from dccbench.spec.run import RunSpec

_PLOT_PIXELS = (792, 1656)


def learning_curve(run: StoredRun) -> list[CurvePoint]:
    """What the first release trained has no curve, even if it was resumed since. It gets a point an epoch."""
    points = read_curve(run.folder)
    earlier = [
        CurvePoint(
            epoch=row.step / run.spec.steps_per_epoch,
            loss=row.train_loss,
            **row.model_dump(include={"step", "lr", "top1", "top5"}),
        )
        for row in read_metrics(run.folder)
        if not points or row.step < points[0].step
    ]
    return [*earlier, *points]


def has_batch_norm(run: StoredRun) -> bool:
    """The first release did not record it, but its weights hold the running statistics."""
    if run.result and run.result.batch_norm is not None:
        return run.result.batch_norm
    try:
        with safe_open(run.folder / WEIGHTS, "numpy") as weights:
            return any(name.endswith("running_var") for name in weights.keys())  # noqa: SIM118
    except (OSError, SafetensorError):  # tables need no weights
        return False


def implied_studies(stored: Mapping[str, StoredRun], records: Iterable[StudyRecord]) -> list[StudyRecord]:
    """Return a study for each suite and budget that was launched before every launch stored one."""
    listing_suites = defaultdict(set)
    for record in records:
        for setting in filter(None, (arm.choose(stored.get).setting for arm in record.arms)):
            for name in setting.runs.values():
                listing_suites[name].add(record.suite)
    launched = defaultdict(list)
    for run in stored.values():
        if not run.spec.is_trial:
            launched[run.spec.suite, run.spec.budget_id].append(run)
    # A later study may share some of such a launch's runs, and they still belong to the launch too.
    return [
        StudyRecord(suite=suite, rule=_implied_rule(runs[0].spec), arms=tuple(_implied_arms(runs)))
        for (suite, _), runs in launched.items()
        if any(suite not in listing_suites[run.spec.name] for run in runs)
    ]


def is_bundled(spec: RunSpec) -> bool:
    """Whether the network is the bundled model's as its file is now. A user's file may share that name."""
    model = spec.model
    return model.name in bundled("model") and (
        model.identity() == load_model(model.name, spec.budget.image_size).identity()
    )


def is_unlisted_output(path: Path) -> bool:
    """Whether a table or plot is from a release that kept no list of what it wrote.

    A table is known by its LaTeX form's first line, and a plot by its PNG's maker and a paper's widths.
    """
    is_plot = path.suffix in (".png", ".pdf")
    telling = path.with_suffix(".png" if is_plot else ".tex")
    head = telling.read_bytes()[:200] if telling.is_file() else b""
    if is_plot:
        return b"Matplotlib" in head and int.from_bytes(head[16:20]) in _PLOT_PIXELS
    return head.startswith(rb"% Needs \usepackage{booktabs")


def _implied_rule(spec: RunSpec) -> Rule:
    return Rule(budget=spec.budget, data=spec.data, init=spec.init_id)


def _implied_arms(runs: Sequence[StoredRun]) -> Iterator[Arm]:
    """An arm has one run for a seed, so a seed that was repeated from other weights starts another arm."""
    repeats, alike = Counter[tuple[str, int]](), defaultdict(list)
    for run in runs:
        network = digest(run.spec.model.identity())
        repeats[network, run.spec.seed] += 1
        alike[network, repeats[network, run.spec.seed]].append(run)
    for own in alike.values():
        spec, result = own[0].spec, next((run.result for run in own if run.result), None)
        is_timms = spec.model.name == spec.model.architecture
        yield Arm(
            model=spec.model,
            cost=Cost(**result.model_dump(include=set(Cost.model_fields))) if result else None,
            is_custom=not (is_timms or is_bundled(spec)),
            settings=(Setting(runs={run.spec.seed: run.spec.name for run in own}),),
        )
