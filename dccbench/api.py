"""dccbench from Python. docs/python.md is the manual. Each function imports what it needs, torch last."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from dccbench.errors import InputError, Stopped
from dccbench.runtime.terminal import is_first_rank, showing_log
from dccbench.spec.cluster import load_profile
from dccbench.spec.options import DeviceType
from dccbench.spec.presets import DEFAULT_OUT
from dccbench.spec.request import Counting, RunRequest, as_settings, from_keywords
from dccbench.spec.suite import Suite

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from dccbench.cluster.submit import Submitted
    from dccbench.records.jobs import Status
    from dccbench.report.results import Results
    from dccbench.study.stages import Stages

__all__ = ["InputError", "RunsFailedError", "load_model", "load_results", "profile", "run", "submit"]

Location = str | PathLike[str]
# A name, a file, or a mixer's class.
Model = Location | Callable[..., object]
# A mapping, or the flag's own KEY=VALUE texts.
Settings = Mapping[str, object] | Iterable[str]


class RunOptions(TypedDict, total=False):
    """The flags of `run` and `submit`. `budget` stands for `--set`."""

    data: Location | None
    out: Location
    models: Model | Iterable[Model] | None
    seeds: int | str | Iterable[int] | None
    budget: Settings | None
    grid: Settings | None
    search: Settings | None
    init: Location | None
    device: DeviceType | None
    jobs: int | None
    workers: int | None
    threads: int | None
    micro_batch: int | None
    compile: bool | None
    cuda_graph: bool | None
    checkpoint_minutes: float | None
    eval_every: float | None


class RunsFailedError(RuntimeError):
    """`causes` says why each run did not finish, by name, and `results` holds those that did as well.

    `statuses` has the same names, each with a `state` and a `cause` code for a program to test.
    An arm whose trials all diverged has no run to name, and is there under its own name.
    """

    def __init__(self, statuses: Mapping[str, "Status"], results: "Results") -> None:
        super().__init__(statuses, results)
        self.statuses, self.results = statuses, results
        self.causes = {name: status.reason or status.state for name, status in statuses.items()}

    def __str__(self) -> str:
        return "; ".join(f"{name}: {cause}" for name, cause in self.causes.items())


def run(suite: Location, **options: Unpack[RunOptions]) -> "Results":
    """Train a suite here, write the folder's tables, and return these runs' results.

    `suite` may be a study's record, DIR/studies/NAME.json, which `seeds` and `models` then extend.
    Finished runs are skipped and stopped ones resume. A mistake raises `InputError` before any training.
    A run that fails raises `RunsFailedError`, once the others have been trained.
    """
    request, loaded = _read_request("run", suite, options)

    from dccbench.report.results import Results, write_tables
    from dccbench.study.driver import train_here

    with showing_log():
        trained = train_here(request, loaded)
        if trained.is_cut_short:
            raise Stopped(trained.signal)
        studies = [study.name for study in trained.stages.studies]
        results = Results([request.folder], trained.outcomes.keys(), study=studies)
        if is_first_rank():
            write_tables([request.folder], request.folder)
    if unfinished := trained.unfinished:
        raise RunsFailedError(unfinished, results)
    if trained.signal:
        raise Stopped(trained.signal, results)
    return results


def submit(
    suite: Location,
    *,
    cluster: Location,
    slurm: Settings | None = None,
    dry_run: bool = False,
    wait: bool = False,
    **options: Unpack[RunOptions],
) -> "Submitted":
    """Queue a suite on SLURM, and return each run's `name`, `state` and `job_id` as `.runs`.

    With `wait`, return when the jobs have ended, and raise `RunsFailedError` if a run did not finish.
    """
    request, loaded = _read_request("submit", suite, options)
    settings = as_settings(slurm or ())
    site = load_profile(
        str(cluster), [*settings, *([f"runs_per_job={request.jobs}"] if request.jobs else [])]
    )
    command = request.command("submit", f"--cluster={cluster}", *(f"--slurm={each}" for each in settings))
    out = request.folder.resolve()

    from dccbench.cluster.submit import submit_runs

    def make_stages() -> "Stages":
        from dccbench.runtime.state import isolated_torch_state
        from dccbench.study.plan import plan

        chosen = request.options(loaded, request.device or site.device, site.checkpoint_minutes)
        with isolated_torch_state():
            return plan(loaded, out, chosen, ranks=site.ranks, command=command).stages

    with showing_log():
        submitted = submit_runs(make_stages, site, str(cluster), out, dry_run=dry_run, device=request.device)
        if wait and not dry_run:
            unfinished = {status.run: status for status in submitted.wait()}
            submitted = submitted.with_final_runs()
            if unfinished:
                raise RunsFailedError(unfinished, submitted.results())
    return submitted


def _read_request(function: str, suite: Location, options: RunOptions) -> tuple[RunRequest, Suite]:
    keywords = {**options, "models": _named(options.get("models"))}
    request = from_keywords(RunRequest, function, suite=suite, **keywords)
    if not request.names_a_record:
        return request, request.load_suite()
    from dccbench.study.extend import load_stored_suite

    return request, load_stored_suite(request)


def _named(models: Any) -> Any:
    """Return the text that stands for each path, class or function among these."""
    if callable(models):
        from dccbench.models.passed import as_reference

        return as_reference(models)
    if isinstance(models, Iterable) and not isinstance(models, str):
        return list(map(_named, models))
    return fspath(models) if isinstance(models, PathLike) else models


def profile(
    *models: Model | Iterable[Model], size: int = 224, classes: int = 1000, out: Location | None = None
) -> "pd.DataFrame":
    """Count each model's parameters and multiply-accumulates for one image, as `profile --json` does."""
    names = [
        name
        for each in models
        for name in ([each] if isinstance(each, str | PathLike) or callable(each) else each)
    ]
    asked = from_keywords(Counting, "profile", models=_named(names), size=size, classes=classes, out=out)

    import pandas as pd

    from dccbench.cost.count import profile_model
    from dccbench.models.registry import resolve_model
    from dccbench.records.costs import store_costs
    from dccbench.runtime.state import isolated_torch_state

    specs = [resolve_model(name, asked.size) for name in asked.models]
    with showing_log(), isolated_torch_state():
        costs = [profile_model(spec, asked.size, asked.classes) for spec in specs]
    if asked.out:
        store_costs(Path(asked.out).expanduser(), costs)
    return pd.DataFrame([cost.as_row() for cost in costs])


def load_results(
    *folders: Location,
    study: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    against: str | Iterable[str] = (),
) -> "Results":
    """Read output folders, by default `outputs`. This needs no torch, and writes nothing."""
    from dccbench.report.results import Results

    def names(given: str | Iterable[str]) -> list[str]:
        return [str(given)] if isinstance(given, str | PathLike) else list(map(str, given))

    paths = [Path(folder).expanduser() for folder in folders or [DEFAULT_OUT]]
    return Results(paths, study=names(study), exclude=names(exclude), against=names(against))


def load_model(folder: Location, *, model: Model | None = None) -> "nn.Module":
    """Return a finished run's network at its own size, on the CPU and in eval mode.

    `timm.data.resolve_model_data_config` gives its preprocessing, and `.pretrained_cfg["label_names"]` its
    classes. A mixer of your own needs `model`: its file, its class, or the run's copy, FOLDER/mixer.
    """
    from dccbench.analysis import load
    from dccbench.runtime.state import isolated_torch_state

    with isolated_torch_state():
        return load.load_model(Path(folder), _named(model))
