"""The sentences of the report's first screen, which must follow the records."""

import pytest

from dccbench.records.probes import bundled_probes
from dccbench.report.audit.table import audit_table
from dccbench.report.evidence import Evidence
from dccbench.report.opening import opening_of, score_text, setting_text
from dccbench.report.scaling.answer import growth_answer
from dccbench.report.stats.findings import findings_of
from tests.made_up_runs import spec, store, store_study, transfer
from tests.made_up_sweeps import SIDES, made_up_sweep

LEVEL = {"dccnet_nano": 40, "gfnet_nano": 45, "deit_nano": 30}
AUDIT, SQUEEZE = "Is the paper's CIFAR-100 comparison like for like?", "Does the gate read every token?"


def top1(run):
    return LEVEL.get(run.model.name, 42) + run.seed - 100 * abs(run.budget.lr - 2e-3) + 5 * run.budget.mixup


def opening(out):
    evidence = Evidence([out], by_label=True)
    findings = {study.key: findings_of(study) for study in evidence.studies}
    audit = audit_table(evidence.protocol_runs, evidence.costs, bundled_probes(), None)
    found = opening_of(evidence.studies, findings, audit, None)
    return found.compared, {point.question: point.answer for point in found.points}, found.notes


def store_seeds(out, scores):
    for model, own in scores.items():
        for seed, each in enumerate(own):
            store(out, spec("ablation", model, seed), each)


def test_with_no_finished_run_only_the_audit_speaks(tmp_path):
    assert opening(tmp_path)[0].startswith("These folders hold no runs")
    store(tmp_path, spec("cifar100", "deit_ti"), "unfinished")

    compared, answers, _ = opening(tmp_path)

    assert compared.startswith("No run has finished")
    assert list(answers) == [AUDIT, SQUEEZE]
    assert "fine-tuned at 224 px, against baselines trained from scratch at 32 px" in answers[AUDIT]
    assert "only 1 of the 14 rows" in answers[SQUEEZE]


def test_a_tuned_study_leads_and_a_fine_tuned_baseline_speaks_through_the_audit(tmp_path):
    store_study(tmp_path, "ablation-tuned", top1, models=list(LEVEL), search=["lr=1e-3,2e-3,4e-3"])
    for seed, score in enumerate([79, 80, "diverged"]):
        store(tmp_path, transfer("deit_ti", seed), score)

    compared, answers, _ = opening(tmp_path)

    assert compared == (
        "This study trained 3 models on CIFAR-100 at 32 px for 8 epochs, with 5 seeds and the learning rate "
        "tuned for each model. The highest mean top-1 accuracy is 47.0% (GFNet-nano)."
    )
    assert answers["How does DCCNet compare at an equal budget?"] == (
        "DCCNet-nano is better than DeiT-nano (by 10.0 points). It is worse than GFNet-nano (by 5.0 points)."
    )
    assert "DeiT-T reaches 79.5% (2 seeds, leaving out 1 that failed), 11.9 points above" in answers[AUDIT]


def test_a_study_with_trials_alone_comes_last_and_claims_no_training(tmp_path):
    store_study(tmp_path, "ablation-tuned", lambda run: top1(run) if run.is_trial else None)
    store(tmp_path, transfer("deit_ti"), 79)

    shorter, waiting = Evidence([tmp_path], by_label=True).studies

    assert shorter.suites == "cifar100-transfer"
    assert setting_text(waiting) == "This study is planned for 5 models on CIFAR-100 at 32 px for 8 epochs."
    assert score_text(waiting) == "No final run has finished."


def test_a_study_claims_only_the_models_that_it_has_trained(tmp_path):
    store_study(tmp_path, "ablation-tuned", lambda run: top1(run) if run.model.name in LEVEL else None)
    assert opening(tmp_path)[0].startswith("This study trained 3 of its 5 models on CIFAR-100")


def test_a_mean_without_its_failed_seeds_says_so(tmp_path):
    store_seeds(tmp_path, {"dccnet_ti": [70, "diverged", "failed"], "gfnet_ti": [60, 61, 62]})

    compared, answers, notes = opening(tmp_path)

    assert "1 to 3 seeds and one untuned learning rate" in compared
    assert compared.endswith("70.0% § (DCCNet-Ti), leaving out 2 failed seeds.")
    assert "too few seeds to be told from GFNet-Ti (+10.0 points §)" in next(iter(answers.values()))
    assert notes == ["§ Failed seeds are left out of DCCNet-Ti, which can flatter a mean."]


def test_a_grid_is_told_by_its_settings(tmp_path):
    def crossing(run):
        return top1(run) + 10 * (run.model.name == "dccnet_nano" and run.budget.lr > 3e-3)

    store_study(tmp_path, "ablation-nano", crossing, models=list(LEVEL)[:2], grid=["lr=1e-3,2e-3,4e-3"])

    compared, answers, _ = opening(tmp_path)

    assert "a grid of learning rate" in compared
    assert "untuned" not in compared
    assert answers["How does DCCNet compare at an equal budget?"] == (
        "DCCNet-nano is better than GFNet-nano at 1 of 3 settings (by 5.0 points). "
        "It is worse than GFNet-nano at 2 of 3 settings (by 5.0 points)."
    )
    assert answers["Does the learning rate matter?"] == "Yes, by 9.8 to 9.9 points in 2 of 6 comparisons."


def test_a_users_model_leads_though_it_is_not_the_best_nor_in_the_longest_study(tmp_path):
    (mine := tmp_path / "my.toml").write_text('label = "My mixer"\narchitecture = "gfnet"')
    store_study(tmp_path, "ablation-nano", top1, models=[*LEVEL, str(mine)])
    store_seeds(tmp_path, {"dccnet_ti": [70, 71], "gfnet_ti": [60, 61]})

    compared, answers, _ = opening(tmp_path)

    assert compared.endswith("My mixer ranks 2 of 4, with a top-1 accuracy of 43.0%.")
    assert next(iter(answers.items())) == (
        "How does My mixer compare?",
        "My mixer is better than DCCNet-nano (by 2.0 points) and DeiT-nano (by 12.0 points). "
        "It is worse than GFNet-nano (by 3.0 points).",
    )


@pytest.mark.parametrize(
    ("gated", "answer"),
    [
        ([62, 63, 64.1], "Yes, by 2.0 points."),
        ([58, 59, 60.1], "No, it costs 2.0 points."),
        ([60, 61, 62.01], "No. Any difference is within ± 0.5 points."),
        ([64, 60, 65], "No clear effect shows over these seeds (+2.0 points)."),
        ([62], "Too few seeds to tell (+2.0 points)."),
        (["failed"], "Not measured: no seed has finished for every model."),
    ],
)
def test_an_answer_follows_its_verdict(tmp_path, gated, answer):
    store_seeds(tmp_path, {"dccnet_ti": gated, "gfnet_ti_res2": [60, 61, 62]})
    assert opening(tmp_path)[1]["Does the gate help?"] == answer


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({}, "Yes, as far as timings can tell. On a CPU"),
        ({"dcc": lambda n: n**2.5}, "No. On a CPU"),
        ({"dcc": lambda n: n if n == 12544 else n / 1e3}, "These timings cannot tell."),
        ({"sides": SIDES[:2]}, "Not measured"),
    ],
)
def test_the_cost_has_an_answer_that_follows_the_sweep(changes, start):
    assert growth_answer(made_up_sweep(**changes)).startswith(start)
