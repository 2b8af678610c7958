"""Go on with a stored study from its record, whatever has become of the suite's file."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records.folder import StoredRun, read_run
from dccbench.records.mixer_copy import MIXER_COPY, kept_model
from dccbench.records.study import Arm, Origin, StudyRecord
from dccbench.spec.budget import Budget
from dccbench.spec.files import digest
from dccbench.spec.model import ModelSpec, is_lone_mixer
from dccbench.spec.presets import bundled
from dccbench.spec.request import SuiteRequest
from dccbench.spec.run import DataSpec, PretrainedSpec, RunSpec
from dccbench.spec.suite import Suite, entry_named, init_flag, parse_seeds, split_models
from dccbench.spec.suite_file import DIGITS, PRETRAINED, Entry, data_under, read_suite_file
from dccbench.study.expand import PlannedArm, arm_of
from dccbench.study.match import reference_at

_NORMALISATION = {"mean", "std"}


@dataclass(frozen=True)
class StoredSuite(Suite):
    """Its `path` is the record's, and its `entries` are only the models that the study does not have yet."""

    # With the arms that this launch asks for.
    record: StudyRecord

    @property
    def is_as_bundled(self) -> bool:
        return self.record.as_bundled

    @property
    def arm_count(self) -> int:
        return super().arm_count + len(self.record.arms)

    def recorded_arms(self) -> list[PlannedArm]:
        """Return them as they were trained, with the widths that `match` found then."""
        arms = []
        for arm in self.record.arms:
            entry = arm.entry or Entry(model=arm.model.name + ".toml" * arm.is_custom)
            model = self._with_its_code(arm, entry)
            arms.append(PlannedArm(entry, model, arm.values, self.budget_at(arm.values), arm.match_count))
        return arms

    def check_same_rule(self, data: DataSpec, init_ids: Iterable[str | None]) -> None:
        """Anything else would start another study, and train all of it anew."""
        rule = self.record.rule
        if data.fingerprint != rule.data.fingerprint:
            raise InputError(
                f"{self.data} does not hold the images of this study's {rule.data.name}. "
                "Give --data those, or run the suite itself on these."
            )
        if set(init_ids) != {rule.init}:
            raise InputError(f"{self.path}: its runs started from other weights. Give --init those.")
        if self.entries and self.match and self._reference_network() != rule.match_network:
            raise InputError(
                f"{self.path}: {self.match.model} has changed or is gone, so no new model can be matched. "
                "Add them with the suite's own file."
            )

    def _reference_network(self) -> str | None:
        with suppress(InputError):
            return digest(reference_at(self, {}).identity())[:12]
        return None

    def _with_its_code(self, arm: Arm, entry: Entry) -> ModelSpec:
        """The user's own file comes first, since the code may read data beside it."""
        if not (recorded := arm.model.user_code):
            return arm.model
        found = None
        with suppress(InputError):
            found = arm_of(self, entry, arm.values).model.user_code
        if not (found and found.sha256 == recorded.sha256):
            copies = (run.folder / MIXER_COPY for run in _runs(self.path, [arm]))
            if not (copy := next(filter(Path.is_dir, copies), None)):
                raise InputError(
                    f"{self.path}: {arm.model.name}'s code has changed or is gone, and no run has a copy. "
                    "Name its file in --models."
                )
            found = kept_model(copy).user_code
        assert found
        return arm.model.with_source_of(found)


def load_stored_suite(request: SuiteRequest) -> StoredSuite:
    path = Path(request.suite).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"{path}: no such record. `dccbench status DIR` names each study's.")
    record = StudyRecord.load(path)
    if request.budget or request.grid or request.search:
        raise InputError(
            f"{path}: --set, --grid and --search would make another study. Give them to the suite itself."
        )
    origin, rule = record.origin or _origin_of_version_1(record, path, request), record.rule
    data = origin.data if request.data is None else data_under(request.data, Path.cwd())
    if request.data is None and data != DIGITS and not Path(origin.data).exists():
        raise InputError(f"{path}: its data, {rule.data.name}, is no longer at {data}. Give --data PATH.")
    # A model whose file was edited has an arm for each version.
    newest = {digest([arm.model.name, arm.values]): arm for arm in record.arms}.values()
    names = {arm.model.name for arm in newest}
    asked = names if request.models is None else split_models(request.models)
    entries = tuple(entry_named(name, origin.listed) for name in dict.fromkeys(asked) if name not in names)
    if not origin.listed and any(is_lone_mixer(entry.model) for entry in entries):
        raise InputError(f"{path}: does not say which backbone a lone mixer gets. Give a model file.")
    seeds = sorted({seed for arm in newest for setting in arm.settings for seed in setting.runs})
    # Unless the suite named them, a fine-tuning run takes its weights' own.
    named = rule.budget.model_dump(include=_NORMALISATION) if origin.sets_normalisation else {}
    return StoredSuite(
        name=record.suite,
        path=path,
        description=record.description,
        data=data,
        entries=entries,
        listed=origin.listed,
        models_origin="--models",
        seeds=tuple(seeds) if request.seeds is None else parse_seeds(request.seeds),
        init=init_flag(request.init) if request.init else origin.init,
        init_suite=None if request.init else origin.init_suite,
        cpu_threads=origin.cpu_threads,
        budget=Budget.model_validate(rule.budget.identity() | named),
        grid=rule.grid,
        search=rule.search,
        match=rule.match,
        match_entry=origin.match_entry,
        questions=record.questions,
        record=record.model_copy(update={"arms": tuple(arm for arm in newest if arm.model.name in asked)}),
    )


def _origin_of_version_1(record: StudyRecord, path: Path, request: SuiteRequest) -> Origin:
    """Such a record has none, but its runs and any bundled suite show most of it."""
    runs, rule = list(_runs(path, record.arms)), record.rule
    launches = [launch for run in runs if run.result for launch in run.result.launches]
    places = [launch.data for launch in launches if launch.data and Path(launch.data).exists()]
    data = DIGITS if rule.data.layout == DIGITS else request.data or next(reversed(places), None)
    if not data:
        raise InputError(f"{path}: does not say where its data, {rule.data.name}, is now. Give --data PATH.")
    start = runs[0].spec.init if runs else None
    if rule.init and not (request.init or isinstance(start, RunSpec | PretrainedSpec)):
        raise InputError(f"{path}: does not say where its starting weights are. Give --init PATH.")
    file = bundled("suite").get(record.suite)
    listed = read_suite_file(file).models if file and record.as_bundled else ()
    threads = [launch.hardware.threads for launch in launches if launch.hardware.device == "cpu"]
    return Origin(
        data=data_under(data, Path.cwd()) or data,
        init=PRETRAINED if isinstance(start, PretrainedSpec) else None,
        init_suite=start.suite if isinstance(start, RunSpec) else None,
        cpu_threads=next(reversed(threads), None),
        sets_normalisation=bool(_NORMALISATION & rule.budget.identity().keys()),
        listed=listed,
        match_entry=rule.match and entry_named(rule.match.model, listed),
    )


def _runs(record_path: Path, arms: Iterable[Arm]) -> Iterator[StoredRun]:
    folders = (record_path.parent.parent / "runs" / name for arm in arms for name in arm.run_names)
    return filter(None, map(read_run, folders))
