"""Keep a launch from reusing, resuming, averaging or starting from runs that other code trained."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records import lock
from dccbench.records.behaviour import PART_NAMES, Behaviour, differing_parts
from dccbench.records.folder import LOCK, StoredRun, read_run
from dccbench.runtime.processes import CrashError, apart_if_a_users
from dccbench.runtime.state import isolated_torch_state
from dccbench.spec.files import digest
from dccbench.spec.model import ModelSpec
from dccbench.spec.run import RunSpec
from dccbench.study.checks.trial import NOT_YET_COUNTED
from dccbench.study.init import Init
from dccbench.training.behaviour import gives_the_same_outputs, probe_behaviour, probe_budget
from dccbench.training.checkpoints import checkpoint_files
from dccbench.training.optimiser import exempted_names
from dccbench.training.setup import starting_model
from dccbench.training.task import Task


def with_behaviour(tasks: Sequence[Task]) -> list[Task]:
    """Return the tasks, each with what its code computes. One that cannot run here is probed by its job."""
    probed: dict[str, Behaviour] = {}

    def behaviour_of(task: Task) -> Behaviour | None:
        spec = task.spec
        key = digest([spec.model.identity(), probe_budget(spec.budget).identity()])
        if key not in probed and task.cost != NOT_YET_COUNTED:
            with suppress(CrashError):  # its runs will say so
                probed[key] = apart_if_a_users(
                    spec.model, partial(probe_behaviour, spec, task.options.device)
                )
        return probed.get(key)

    return [task.model_copy(update={"behaviour": behaviour_of(task)}) for task in tasks]


def check_same_network(model: ModelSpec, start: Init) -> None:
    """Weights alone cannot show this: the gate and the residuals change no tensor's shape."""
    if not isinstance(trained := start.spec, RunSpec):
        return
    source, own = (each.identity() | {"name": ""} for each in (trained.model, model))
    # A user may have edited the code without changing its outputs, as by adding a way to resize its weights.
    may_be_same = source | {"mixer": None} == own | {"mixer": None}
    compare = partial(gives_the_same_outputs, start.weights.parent, trained, model)
    same_outputs = may_be_same and apart_if_a_users(model, compare)
    if not (source == own if same_outputs is None else same_outputs):
        raise InputError(
            f"{trained.name} is another network than {model.name} is now. Give --init a run of the same one."
        )


def refuse_unlike_runs(tasks: Sequence[Task], out: Path) -> None:
    """Look at every seed that the folder has, since the tables would average them with this launch's."""
    planned = {_group(task.spec): task for task in tasks}
    by_network = {digest(task.spec.model.identity()): task.spec for task in tasks}
    exempts = {
        key: cache(partial(apart_if_a_users, spec.model, partial(_exempts_weights, spec)))
        for key, spec in by_network.items()
    }
    unlike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for folder in sorted(out.glob("runs/*/")):
        with suppress(InputError):  # another run's damaged record should not cost this launch
            run = read_run(folder)
            if not (run and (task := planned.get(_group(run.spec)))):
                continue
            if cause := _difference(run, task, exempts[digest(run.spec.model.identity())]):
                unlike[run.spec.model.name, cause].append(folder.name)
    for (model, cause), (first, *others) in unlike.items():
        more = f" and {len(others)} more" if others else ""
        raise InputError(
            f"{out} has runs of {model} ({first}{more}) that this launch would not repeat: {cause}. They are "
            "kept. Use another --out or another name for the model, or undo the change."
        )


def _group(spec: RunSpec) -> str:
    return digest([spec.model.identity(), spec.budget_id])


def _difference(run: StoredRun, task: Task, exempts_weights: Callable[[], bool]) -> str | None:
    # One that failed before it saved anything starts afresh, with the mended code.
    if not (run.result or run.has_lost or checkpoint_files(run.folder) or lock.is_held(run.folder / LOCK)):
        return None
    if run.spec.normalisation != task.spec.normalisation:
        then, now = (
            f"mean {list(each.input_budget.mean)} and std {list(each.input_budget.std)}"
            for each in (run.spec, task.spec)
        )
        return f"their images had {then}, not {now}"
    if not task.behaviour:
        return None
    if run.result and run.result.params != task.cost.params:
        return f"they have {run.result.params:,} parameters, and the model now has {task.cost.params:,}"
    if stored := Behaviour.read(run.folder):
        parts = differing_parts([stored, task.behaviour])
        return next((f"{PART_NAMES[part]} has changed" for part in parts if part != "backbone"), None)
    # A run with no probe is from version 0.1, which ignored these marks, and numbered its moments otherwise.
    return "they decayed weights that the model exempts" if exempts_weights() else None


def _exempts_weights(spec: RunSpec) -> bool:
    with isolated_torch_state():
        return bool(exempted_names(starting_model(spec)))
