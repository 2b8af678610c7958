"""Read some folders: every study's arms, with the runs that they list as far as those have come."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dccbench.errors import InputError, suggest
from dccbench.records.folder import StoredRun, read_runs
from dccbench.records.migrations import implied_studies
from dccbench.records.published import is_published_folder, published_runs, published_studies
from dccbench.records.scores import Scores, read_outside_scores
from dccbench.records.study import Arm, Choice, Rule, Setting, StudyRecord, read_studies
from dccbench.report.words import counted, key_text, value_text, values_text
from dccbench.spec.files import digest
from dccbench.spec.model import load_model, model_name
from dccbench.spec.presets import bundled
from dccbench.spec.study import Point
from dccbench.spec.suite import load_suite

_HASHES = _DATA, _START, _MATCHED = "the data set", "the starting checkpoint", "the matched network"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """What `--study`, `--exclude` and `--against` ask for. `only` names the runs of one launch."""

    study: Sequence[str] = ()
    exclude: Sequence[str] = ()
    against: Sequence[str] = ()
    only: Collection[str] | None = None


@dataclass(frozen=True)
class ListedArm:
    record: StudyRecord
    # The record's name, or the budget's hash where the rule is a budget alone. Such studies join.
    study: str
    arm: Arm
    choice: Choice
    # For each setting, its trial if that has a folder.
    trials: tuple[StoredRun | None, ...]
    # The final runs at the chosen setting.
    runs: tuple[StoredRun, ...]
    # Whether every run that it needs has finished or failed.
    has_ended: bool
    # Whether its runs are dccbench's own, beside a user's, and whether they come from none of the folders.
    is_published: bool = False
    is_borrowed: bool = False

    @property
    def is_joined(self) -> bool:
        return _is_a_budget_alone(self.record.rule)

    @property
    def place(self) -> tuple[str, str]:
        """Equal for the listings that make one arm."""
        return self.study, digest(self.arm.model.identity()) if self.is_joined else self.arm.key


@dataclass(frozen=True)
class Listing:
    arms: list[ListedArm]
    # Those in the folders. Trials come last.
    runs: list[StoredRun]
    # Of weights that no run here trained.
    outside_scores: list[Scores]
    notes: list[str]


def read_folders(folders: Sequence[Path], selection: Selection) -> Listing:
    """A published run never stands in for a user's: an arm that the user has begun is the user's alone."""
    own_folders = [folder for folder in folders if not is_published_folder(folder)] or folders
    wanted = {Path(name).stem if name.endswith(".json") else name for name in selection.study}
    stored, arms = _read(own_folders, wanted)
    _, others = _read([folder for folder in folders if folder not in own_folders], wanted)
    others = [replace(each, is_published=True) for each in others]
    rivals, notes = _borrow(arms, {each.study for each in others})
    published = arms if all(map(is_published_folder, folders)) else others
    begun = {each.place for each in arms if each.runs or any(each.trials)}
    others = [each for each in (*others, *rivals) if each.place not in begun]
    taken = {each.place for each in others}
    arms = [*(each for each in arms if each.place not in taken), *others]
    arms += _yet_to_launch(published, arms)
    runs = [*stored.values(), *_runs_of(each for each in others if not each.is_borrowed).values()]
    outside = [scores for folder in dict.fromkeys(folders) for scores in read_outside_scores(folder)]
    return _select(arms, runs, outside, notes, replace(selection, study=sorted(wanted)))


def model_names(given: Sequence[str]) -> list[str]:
    return [model_name(name.strip()) for each in given for name in each.split(",")]


def _is_a_budget_alone(rule: Rule) -> bool:
    return not (rule.grid or rule.search or rule.match)


def _read(folders: Sequence[Path], wanted: Collection[str]) -> tuple[dict[str, StoredRun], list[ListedArm]]:
    """A run that is in several folders counts once, from the first one where it finished."""
    stored: dict[str, StoredRun] = {}
    for run in (run for folder in folders for run in read_runs(folder)):
        kept = stored.setdefault(run.spec.name, run)
        if run.result and not kept.result:
            stored[run.spec.name] = run
        elif run.result and kept.result and run.result.top1 != kept.result.top1:
            log.warning("%s repeats %s with another score, and is left out.", run.folder, kept.folder)
    records, arms = read_studies(folders), list[ListedArm]()
    # A superseded study is still shown to those who name its record.
    shown = {record.name: record for record in (*_widest(records), *(r for r in records if r.name in wanted))}
    for record in [*shown.values(), *implied_studies(stored, records)]:
        narrower = defaultdict(list)
        if record.rule.varied_keys:
            for arm in (arm for each in records if each.is_superseded_by(record) for arm in each.arms):
                narrower[arm.key].append(arm)
        arms += _listed_arms(record, stored, narrower)
    return stored, arms


def _widest(records: Sequence[StudyRecord]) -> list[StudyRecord]:
    """Return those that no wider grid or search has superseded."""
    varied = [record for record in records if record.rule.varied_keys]
    return [r for r in records if not (r.rule.varied_keys and any(map(r.is_superseded_by, varied)))]


def _listed_arms(
    record: StudyRecord, stored: Mapping[str, StoredRun], narrower: Mapping[str, Sequence[Arm]]
) -> Iterator[ListedArm]:
    """`narrower` has each arm on the superseded grids, where it may have had more seeds."""
    name, is_joined = record.name, _is_a_budget_alone(record.rule)
    for arm in record.arms:
        choice = arm.choose(stored.get)
        settings = (setting for each in (arm, *narrower.get(arm.key, ())) for setting in each.settings)
        chosen = [each for each in settings if choice.setting and each.values == choice.setting.values]
        names = sorted({run for setting in chosen for run in setting.runs.values()})
        runs = tuple(stored[run] for run in names if run in stored)
        trials = tuple(stored.get(setting.trial or "") for setting in arm.settings)
        ended = {run.spec.name for run in runs if run.result or run.failure}
        has_ended = not choice.is_waiting and all(ended >= {*each.runs.values()} for each in chosen[:1])
        if runs or not is_joined:
            study = runs[0].spec.budget_id if is_joined else name
            yield ListedArm(record, study, arm, choice, trials, runs, has_ended)


def _yet_to_launch(published: Sequence[ListedArm], shown: Sequence[ListedArm]) -> list[ListedArm]:
    """Return the arms that a published study's bundled suite plans, and that no record lists as yet.

    Their comparisons count in the adjustment, so publishing a study in parts makes no verdict easier.
    """
    listed, planned = {(each.study, each.arm.model.name) for each in shown}, []
    for like in {(each.study, values_text(each.arm.values)): each for each in published}.values():
        if like.is_joined or like.record.suite not in bundled("suite"):
            continue
        settings = tuple(Setting(values=s.values, runs=dict.fromkeys(s.runs, "")) for s in like.arm.settings)
        for name in load_suite(like.record.suite).models:
            if (like.study, name) not in listed:
                model = load_model(name, like.record.rule.budget.image_size)
                arm = Arm(model=model, values=like.arm.values, settings=settings)
                waiting, trials = Choice(None, is_waiting=True), (None,) * len(settings)
                planned.append(
                    replace(like, arm=arm, choice=waiting, trials=trials, runs=(), has_ended=False)
                )
    return planned


def _runs_of(arms: Iterable[ListedArm]) -> dict[Path, StoredRun]:
    return {run.folder: run for each in arms for run in (*each.runs, *each.trials) if run}


def _borrow(arms: Sequence[ListedArm], at_hand: Collection[str]) -> tuple[list[ListedArm], dict[str, str]]:
    """Return the scored arms of each study's published twin, and by study why it cannot have them."""
    studies = defaultdict(list)
    for each in arms:
        if not each.is_joined and each.study not in at_hand:
            studies[each.study].append(each)
    published, rivals, notes = _widest(published_studies()) if studies else [], [], {}
    for name, own in studies.items():
        record = own[0].record
        namesakes = {each.name: each for each in published if each.suite == record.suite}
        if twin := namesakes.get(name):
            stored = {run: found for arm in twin.arms for run, found in published_runs(arm).items()}
            theirs = [each for each in _listed_arms(twin, stored, {}) if _precisions([each])]
            here, there = _precisions(own), _precisions(theirs)
            if not (here and there) or here & there:
                rivals += [_as_borrowed(each, record) for each in theirs]
                continue
            causes = [f"it ran in {min(here)} here and in {min(there)} there"]
        else:
            every = (list(_rule_differences(record.rule, each.rule)) for each in namesakes.values())
            causes = min(every, key=len, default=[])
        if causes:
            notes[name] = (
                f"This {record.suite} is not comparable with the published one: {'; '.join(causes)}."
            )
    return rivals, notes


def _as_borrowed(listed: ListedArm, record: StudyRecord) -> ListedArm:
    """The user's record says what is asked of it."""
    arm = listed.arm.model_copy(update={"is_custom": False})
    return replace(listed, record=record, arm=arm, is_published=True, is_borrowed=True)


def _precisions(arms: Iterable[ListedArm]) -> set[str]:
    return {run.result.precision for each in arms for run in each.runs if run.result}


def _rule_differences(own: Rule, published: Rule) -> Iterator[str]:
    here, there = _rule_values(own), _rule_values(published)
    for key in here | there:
        if here.get(key) != there.get(key) and key in _HASHES:
            yield f"{key} differs"
        elif here.get(key) != there.get(key):
            first, second = ("not set" if v.get(key) is None else value_text(v[key]) for v in (here, there))
            yield f"{key} is {first} here and {second} there"


def _rule_values(rule: Rule) -> Point:
    search = rule.search.axes if rule.search else {}
    return {
        **{key_text(key): value for key, value in rule.budget.model_dump(mode="json").items()},
        _DATA: rule.data.fingerprint,
        _START: rule.init,
        **{f"the grid's {key_text(key)}": list(values) for key, values in rule.grid.items()},
        **{f"the search's {key_text(key)}": list(values) for key, values in search.items()},
        "the validation share": rule.search.validation if rule.search else None,
        "match": values_text(rule.match.model_dump(exclude_none=True)) if rule.match else None,
        _MATCHED: rule.match_network,
    }


def _select(
    arms: list[ListedArm],
    runs: list[StoredRun],
    outside: list[Scores],
    notes: Mapping[str, str],
    selection: Selection,
) -> Listing:
    weights = {scores.weights.model.name for scores in outside if scores.weights}
    models = {*(each.arm.model.name for each in arms), *(run.spec.model.name for run in runs), *weights}
    excluded = _known("--exclude", "model", model_names(selection.exclude), models)
    if selection.study:
        arms = _of_studies(arms, selection)
        names = {name for each in arms for name in each.arm.run_names}
        folders = _runs_of(arms)
        runs, outside = [run for run in runs if run.spec.name in names or run.folder in folders], []
    if (only := selection.only) is not None:
        launched = {each.study for each in arms if not set(each.arm.run_names).isdisjoint(only)}
        arms = [
            replace(each, runs=tuple(run for run in each.runs if each.is_borrowed or run.spec.name in only))
            for each in arms
            if (each.study in launched if each.is_borrowed else not set(each.arm.run_names).isdisjoint(only))
        ]
        arms = [each for each in arms if each.runs or not each.is_joined]
        runs = [run for run in runs if run.spec.name in only]
    arms = [each for each in arms if each.arm.model.name not in excluded]
    runs = [run for run in runs if run.spec.model.name not in excluded]
    _known("--against", "model", model_names(selection.against), {each.arm.model.name for each in arms})
    shown = dict.fromkeys(notes[each.study] for each in arms if each.study in notes)
    return Listing(
        arms,
        sorted(runs, key=lambda run: run.spec.is_trial),
        [scores for scores in outside if not (scores.weights and scores.weights.model.name in excluded)],
        [*shown, *_superseded_note(arms, runs)],
    )


def _of_studies(arms: Sequence[ListedArm], selection: Selection) -> list[ListedArm]:
    """A study goes by its suite's name, its record's name or file, or the tables' `study`."""
    records = {id(each.record): each.record for each in arms}
    record_names = {key: record.name for key, record in records.items()}
    names = [{each.record.suite, record_names[id(each.record)], each.study[:6]} for each in arms]
    wanted = set(selection.study)
    if selection.only is None:  # a launch names its own, which may have no run yet
        _known(
            "--study", "study", sorted(wanted.difference(*names)), {each.suite for each in records.values()}
        )
    return [each for each, own in zip(arms, names, strict=True) if own & wanted]


def _known(flag: str, kind: str, names: Sequence[str], known: Collection[str]) -> set[str]:
    for name in names:
        if name not in known:
            fix = suggest(name, known, f"They hold {', '.join(sorted(known)) or 'none'}.")
            raise InputError(f"{flag} {name!r}: these folders hold no {kind} of that name. {fix}")
    return set(names)


def _superseded_note(arms: Sequence[ListedArm], runs: Sequence[StoredRun]) -> list[str]:
    shown = _runs_of(arms)
    labels = [run.spec.model.label for run in runs if not run.spec.is_trial and run.folder not in shown]
    models = "; ".join(sorted(set(labels)))
    note = f"Left out: {counted(len(labels), 'run')} of {models}, at what a narrower search had chosen."
    return [note] if labels else []
