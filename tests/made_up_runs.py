"""Records with invented scores, for testing what is done with records."""

import functools

import numpy as np

from dccbench.records.correct import Correct
from dccbench.records.folder import prepare, read_run, run_folder
from dccbench.records.formats import Code, Cost, Failure, Hardware, Launch, Result, now
from dccbench.records.scores import OutsideWeights, Scores
from dccbench.records.study import Arm, Rule, Setting, StudyRecord
from dccbench.spec.axes import budget_part
from dccbench.spec.model import load_model
from dccbench.spec.paper import load_paper
from dccbench.spec.presets import is_path
from dccbench.spec.run import DataSpec, PretrainedSpec, RunSpec
from dccbench.spec.study import points
from dccbench.spec.suite import load_suite


def wordnet_ids():
    from timm.data import ImageNetInfo  # loads torch

    return ImageNetInfo().label_names()


@functools.cache
def standard_data(suite):
    standard = load_paper().protocols["cifar100" if suite.startswith("ablation") else suite].data
    names = wordnet_ids() if standard.class_names_digest else map(str, range(standard.classes))
    return DataSpec(
        name="data",
        layout="folders",
        classes=tuple(names),
        fingerprint=standard.fingerprint or "f" * 64,
        held_out_balanced=True,
        **standard.model_dump(include={"train_images", "held_out_images", "train_bytes", "held_out_bytes"}),
    )


def spec(suite, model, seed=0, settings=(), **changes):
    budget = load_suite(suite, settings=settings).budget
    fields = {"suite": suite, "model": load_model(model, budget.image_size), "data": standard_data(suite)}
    return RunSpec(seed=seed, budget=budget, **fields | changes)


def transfer(model, seed=0, sha256="0", **changes):
    init = PretrainedSpec(source="timm", name=f"{model}.in1k", sha256=sha256)
    return spec("cifar100-transfer", model, seed, init=init, **changes)


def launch(first_step=0, source="a", commit=None, micro_batch=512, ranks=1, **libraries):
    return Launch(
        started=now(),
        first_step=first_step,
        command=("dccbench",),
        code=Code(version="0.1.0", source_sha256=source * 64, commit=commit),
        libraries={"torch": "2.9.0", **libraries},
        hardware=Hardware(device="cpu", name="made up", ranks=ranks, threads=1, platform=""),
        workers=0,
        micro_batch=micro_batch,
        compiled=False,
    )


def store(out, run, top1, correct=None, **changes):
    """`top1` is a score, "failed", "diverged" or "unfinished"."""
    folder = run_folder(out, run)
    prepare(folder, run)
    if top1 in ("failed", "diverged"):
        Failure(cause="made up", diverged=top1 == "diverged").write(folder)
    elif top1 != "unfinished":
        fields = {
            **{"suite": run.suite, "model": run.model.name, "seed": run.seed, "steps": run.steps},
            **{
                "top1": top1,
                "top5": min(top1 + 15, 100),
                "evaluated": run.data.held_out_images,
                "train_loss": 1,
            },
            **{"params": 1, "macs": 2, "macs_without_fft": 1, "precision": "bf16"},
            **{"batch_fingerprint": str(run.seed), "pixel_checksum": "0"},
            **{"images_per_second": 1, "wall_time_s": 1, "launches": (), "spec": run},
        }
        if correct is not None:
            Correct.of(correct).write(folder)
        Result(**fields | changes).write(folder)
    return folder


def store_study(out, suite, top1, data=None, changes=lambda run: {}, **flags):
    """Store what `run` would. `top1` scores each run's spec, and None leaves it out. Stored runs are kept."""
    loaded, data = load_suite(str(suite), **flags), data or standard_data("cifar100")
    for_trials = data.model_copy(update={"validation": 0.1, "fingerprint": "v" * 64})

    def train(run):
        if not run_folder(out, run).exists() and (score := top1(run)) is not None:
            store(out, run, score, **changes(run))
        return run.name

    def arm(entry, point):
        plain = load_model(entry.model, loaded.budget_at(point).image_size)
        arguments = {key: point[key] for key in point.keys() - budget_part(point).keys()}
        arguments = plain.arguments | entry.arguments | arguments
        label = entry.label or entry.name or plain.label
        model = plain.model_copy(update={"name": entry.known_as, "label": label, "arguments": arguments})

        def at(values, seed, on=data):
            budget = loaded.budget_at(point | values)
            return RunSpec(suite=loaded.name, model=model, seed=seed, budget=budget, data=on)

        settings = [
            Setting(
                values=values,
                trial=train(at(values, 0, for_trials)) if loaded.search else None,
                runs={seed: at(values, seed).name for seed in loaded.seeds},
            )
            for values in loaded.settings
        ]
        made = Arm(
            model=model,
            cost=Cost(params=1, macs=1000 + 10 * len(model.name), macs_without_fft=1),
            match_count=1000 if loaded.match else None,
            values=point,
            is_custom=is_path(entry.model),
            settings=settings,
        )
        if chosen := made.choose(lambda name: read_run(out / "runs" / name)).setting:
            for seed in loaded.seeds:
                train(at(chosen.values, seed))
        return made

    rule = Rule(budget=loaded.budget, data=data, grid=loaded.grid, search=loaded.search, match=loaded.match)
    arms = [arm(entry, point) for point in points(loaded.grid) for entry in loaded.entries]
    record = StudyRecord(
        suite=loaded.name, rule=rule, questions=loaded.questions, as_bundled=loaded.is_as_bundled, arms=arms
    )
    record.store(out)
    return record


def score(folder, top1, **changes):
    """On a further test set of 100 images, of which the first `top1` are right."""
    fields = {
        **{"data": "v2", "fingerprint": "a" * 64, "evaluated": 100, "balanced": True},
        **{"top1": top1, "top5": 100, "correct": Correct.of(np.arange(100) < top1), "class_order": "stored"},
        **{"precision": "fp32", "weights_sha256": "0", "device": "cpu"},
        **launch().model_dump(include={"command", "code", "libraries"}),
    }
    Scores(**fields | changes).write(folder)


def score_weights(out, model, name, top1, origin="timm", size=224, **changes):
    """As `eval --out` keeps it, by default on ImageNet's validation set."""
    weights = OutsideWeights(model=load_model(model, size), name=name, origin=origin)
    fields = {"is_imagenet_validation": True, "data": "val", "weights": weights, "image_size": size}
    score(weights.folder(out, name), top1, **fields | changes)
