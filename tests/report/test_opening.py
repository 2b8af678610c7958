"""The sentences of the report's first screen, which must follow the records."""

import pytest

from dccbench.records.probes import bundled_probes
from dccbench.report.audit.table import audit_table
from dccbench.report.data import ReportData
from dccbench.report.findings import (
    ONE_READING,
    OUTSIDE_WEIGHTS,
    findings_of,
    opening_of,
    standing,
    study_text,
)
from dccbench.report.scaling.findings import growth_answer
from dccbench.report.sizes import PREDICTS, size_pairs
from dccbench.spec.paper import PRINTED
from dccbench.spec.suite import load_suite
from tests.made_up_runs import score_weights, spec, store, store_study, transfer
from tests.made_up_sweeps import SIDES, made_up_sweep

LEVEL = {"dccnet_nano": 40, "gfnet_nano": 45, "deit_nano": 30}
AUDIT = "Is the paper's CIFAR-100 comparison like for like?"


def top1(run):
    return LEVEL.get(run.model.name, 42) + run.seed - 100 * abs(run.budget.lr - 2e-3) + 5 * run.budget.mixup


def opening(out):
    data = ReportData([out])
    findings = {key: findings_of(data, study) for key, study in data.studies.items()}
    found = opening_of(data, findings, audit_table(data.protocols, data.costs, bundled_probes(), None))
    answers = {each.question: each.answer.removesuffix(f" {ONE_READING}") for each in found.findings}
    return found.compared, answers, found.notes, [ONE_READING in each.answer for each in found.findings]


def publish(out):
    (out / PRINTED).parent.mkdir()
    (out / PRINTED).touch()


def store_seeds(out, scores):
    for model, own in scores.items():
        for seed, each in enumerate(own):
            store(out, spec("ablation", model, seed), each)


def test_only_the_projects_own_report_opens_with_the_audit(tmp_path):
    assert opening(tmp_path)[0].startswith("These folders hold no runs")
    store(tmp_path, spec("cifar100", "deit_ti"), "unfinished")
    assert opening(tmp_path)[:2] == ("No run has finished yet, so none has an accuracy.", {})

    publish(tmp_path)

    answers = opening(tmp_path)[1]
    assert list(answers) == [AUDIT]
    assert "fine-tuned at 224 px, against baselines trained from scratch at 32 px" in answers[AUDIT]


def test_a_tuned_study_leads_and_a_fine_tuned_baseline_speaks_through_the_audit(tmp_path):
    store_study(tmp_path, "ablation-tuned", top1, models=list(LEVEL), search=["lr=1e-3,2e-3,4e-3"])
    for seed, score in enumerate([79, 80, "diverged"]):
        store(tmp_path, transfer("deit_ti", seed), score)
    publish(tmp_path)

    compared, answers, *_ = opening(tmp_path)

    assert compared == (
        "This study trains 5 models on CIFAR-100 at 32 px for 8 epochs (5 seeds, learning rate tuned). "
        # Its record lists only the three that were launched.
        "It is incomplete: 3 of 5 have ended all their runs. Verdicts allow for 9 comparisons. "
        "The highest mean top-1 accuracy is 47.0% (GFNet-nano)."
    )
    assert answers["How does DCCNet compare at an equal budget?"] == (
        "DCCNet against GFNet: worse (−5.0 points). DCCNet against DeiT: better (+10.0 points)."
    )
    assert "DeiT-T reaches 79.5% (2 seeds, leaving out 1 that failed), 11.9 points above" in answers[AUDIT]


def test_a_study_with_trials_alone_comes_last_and_claims_no_training(tmp_path):
    store_study(tmp_path, "ablation-tuned", lambda run: top1(run) if run.is_trial else None)
    store(tmp_path, transfer("deit_ti"), 79)

    data = ReportData([tmp_path])

    shorter, waiting = data.studies.values()
    assert shorter.suites == "cifar100-transfer"
    assert study_text(data, waiting) == (
        "This study is planned for 5 models on CIFAR-100 at 32 px for 8 epochs. No final run has finished."
    )


def test_an_incomplete_study_says_so_and_answers_only_from_what_has_run(tmp_path):
    ran = ("dccnet_nano", "gfnet_nano_res2", "dccnet_nano_spatial")
    store_study(tmp_path, "gate-nano", lambda run: top1(run) if run.model.name in ran else None)

    compared, answers, _, with_reading = opening(tmp_path)

    assert "It is incomplete: 3 of 7 have ended all their runs" in compared
    assert answers == {
        "Does the gate help?": "Gate against none, with two residuals: worse (−2.0 points). "
        "Spatial gate against none: equal within ± 0.5 (+0.0 points).",
        "Does the reading of the squeeze matter?": (
            "Spatial squeeze against the spectrum's: better (+2.0 points)."
        ),
    }
    assert with_reading == [True, False]


def test_a_study_with_the_same_runs_adds_the_spatial_reading_to_the_gates_answer(tmp_path):
    store_study(tmp_path, "ablation-tuned", top1)
    store_study(tmp_path, "gate-nano", top1, models=["dccnet_nano", "gfnet_nano_res2", "dccnet_nano_spatial"])
    publish(tmp_path)

    _, answers, _, with_reading = opening(tmp_path)

    assert answers["Does the gate help?"] == (
        "Gate against none, with two residuals: worse (−2.0 points). "
        "The study gate-nano (incomplete) adds 1 comparison. "
        "Spatial gate against none: equal within ± 0.5 (+0.0 points)."
    )
    assert with_reading == [True, False, False, False]


@pytest.mark.parametrize(("suite", "planned"), [("gate-nano", 7), ("mixers-nano", 11)])
def test_a_study_published_in_parts_is_adjusted_for_all_that_its_suite_plans(tmp_path, suite, planned):
    def scattered(run):
        return top1(run) + run.seed**2 * len(run.model.name) % 7 / 10

    ran, (part, whole, own) = ["dccnet_nano", "gfnet_nano_res2"], (tmp_path / name for name in "abc")
    store_study(part, suite, scattered, models=ran)
    store_study(whole, suite, lambda run: scattered(run) if run.model.name in ran else None)
    own.mkdir()
    (unpublished,) = ReportData([part]).compared
    publish(part)

    for folders in ([part], [own, part], [whole], [whole, part]):
        first, *others = ReportData(folders).compared
        assert first["adjusted_p"] == pytest.approx(planned * unpublished["adjusted_p"])
        assert [row["adjusted_verdict"] for row in others] == ["not measured"] * (planned - 1)


def test_a_finding_that_the_default_gate_is_not_in_names_no_reading(tmp_path):
    store_seeds(tmp_path, {"gfnet_ti": [60, 61], "gfnet_ti_res2": [62, 63]})
    assert opening(tmp_path)[3] == [False]


def test_a_mean_without_its_failed_seeds_says_so(tmp_path):
    store_seeds(tmp_path, {"dccnet_ti": [70, "diverged", "failed"], "gfnet_ti": [60, 61, 62]})

    compared, answers, notes, _ = opening(tmp_path)

    assert "1 to 3 seeds, one untuned learning rate" in compared
    assert compared.endswith("70.0% § (DCCNet-Ti), leaving out 2 failed seeds.")
    assert list(answers.values()) == ["DCCNet against GFNet: too few seeds to tell (+10.0 points §)."]
    assert notes == ["§ Failed seeds are left out of DCCNet-Ti, which can flatter a mean."]


def test_a_grid_is_told_by_its_settings(tmp_path):
    def crossing(run):
        return top1(run) + 10 * (run.model.name == "dccnet_nano" and run.budget.lr > 3e-3)

    store_study(tmp_path, "ablation-nano", crossing, models=list(LEVEL)[:2], grid=["lr=1e-3,2e-3,4e-3"])

    compared, answers, *_ = opening(tmp_path)

    assert "a grid of learning rate" in compared
    assert "untuned" not in compared
    assert answers["How does DCCNet compare at an equal budget?"] == (
        "DCCNet against GFNet, at lr = 0.001: worse (−5.0 points). Of the 3 comparisons: 1 better, 2 worse."
    )
    assert answers["Does the learning rate matter?"].endswith("Of the 6 comparisons: 2 better, 4 equal.")


def test_a_users_model_leads_though_it_is_not_the_best_nor_in_the_longest_study(tmp_path):
    (mine := tmp_path / "my.toml").write_text('label = "My mixer"\narchitecture = "gfnet"')
    store_study(tmp_path, "ablation-nano", top1, models=[*LEVEL, str(mine)])
    store_seeds(tmp_path, {"dccnet_ti": [70, 71], "gfnet_ti": [60, 61]})

    compared, answers, _, with_reading = opening(tmp_path)

    assert compared.endswith("My mixer ranks 2 of 4, with a top-1 accuracy of 43.0%.")
    assert next(iter(answers.items())) == (
        "How does My mixer compare?",
        "My mixer against DCCNet-nano: better (+2.0 points). Of the 3 comparisons: 2 better, 1 worse.",
    )
    assert not any(with_reading)


@pytest.mark.parametrize(
    ("pooling", "place"),
    [
        ([30, 30, 30], "second of 4, by the 95% intervals of its differences."),
        ([30, "failed", "failed"], "second or third of 4, by the 95% intervals of its differences."),
        ([38, 41, 43], "second or third of 4, by the 95% intervals of its differences."),
        ([38, 38.5, 37.3], "second of 4, by the 95% intervals of its differences, and second or third after"),
    ],
)
def test_a_baselines_place_in_the_field_is_as_wide_as_the_data_leave_it(tmp_path, pooling, place):
    scores = {
        "dccnet_nano": [40] * 3,
        "gfnet_nano_res2": [45] * 3,
        "fnet_nano": [20] * 3,
        "pooling_nano": pooling,
    }
    scores["afno_nano"] = ["failed"] * 3
    store_study(
        tmp_path,
        "mixers-nano",
        lambda run: 1 if run.is_trial else scores[run.model.name][run.seed],
        models=list(scores),
    )

    data = ReportData([tmp_path])

    assert standing(data, *data.studies.values()).startswith(f"DCCNet-nano is {place}")


@pytest.mark.parametrize(
    ("gated", "answer"),
    [
        ([62, 63, 64.1], "better (+2.0 points)."),
        ([58, 59, 60.1], "worse (−2.0 points)."),
        ([60, 61, 62.01], "equal within ± 0.5 (+0.0 points)."),
        ([64, 60, 65], "not separable over these seeds (+2.0 points)."),
        ([62], "too few seeds to tell (+2.0 points)."),
        (["failed"], "no seed has finished for every model."),
    ],
)
def test_an_answer_follows_its_verdict(tmp_path, gated, answer):
    store_seeds(tmp_path, {"dccnet_ti": gated, "gfnet_ti_res2": [60, 61, 62]})

    data = ReportData([tmp_path])

    (finding,) = findings_of(data, *data.studies.values())
    assert finding.answer.partition(": ")[2] == answer


def store_size(out, suite, params, scores, precision="bf16"):
    changes = {"params": params, "precision": precision}
    store_study(out, suite, lambda run: scores[run.model.name], None, lambda _: changes, models=list(scores))


LARGE = {"dccnet_ti": 60, "gfnet_ti": 58, "deit_ti": 50, "gfnet_ti_res2": 63}


def test_two_studies_that_differ_in_size_are_set_side_by_side(tmp_path):
    store_size(tmp_path, "ablation-nano", 200_000, LEVEL)
    store_size(tmp_path, "mixers-nano", 210_000, {"dccnet_nano": 40, "gfnet_nano_res2": 44}, "fp32")
    store_size(tmp_path, "cifar100-short", 7_000_000, LARGE)

    tuned, untuned = size_pairs(ReportData([tmp_path]))

    assert [(a["difference"], b["difference"]) for a, b in untuned.effects] == [(-5, 2), (10, 10)]
    assert untuned.answer == (
        "The same sign at both sizes: 1 of 2 effects. Separable at both: 2, of which 1 with opposite signs."
    )
    assert untuned.labels[0] == "ablation-nano, 0.2 M parameters, 3 epochs, untuned, 3 seeds"
    # The larger study takes this one the other way round.
    assert [(a["difference"], b["difference"]) for a, b in tuned.effects] == [(4, 3)]
    assert tuned.names == ["GFNet, two residuals against DCCNet"]
    assert tuned.labels == [
        "mixers-nano, 0.21 M parameters, 8 epochs, fp32, tuned, 3 seeds",
        "cifar100-short, 7 M parameters, 8 epochs, bf16, tuned, 3 seeds",
    ]


def test_smaller_studies_of_one_budget_give_each_effect_once_and_the_larger_study_leads(tmp_path):
    gate = {"dccnet_nano": 40, "gfnet_nano_res2": 44}
    store_size(tmp_path, "mixers-nano", 200_000, gate)
    store_size(tmp_path, "gate-nano", 200_000, gate | {"dccnet_nano_spatial": 43})
    store_size(tmp_path, "ablation-tuned", 200_000, gate | LEVEL)
    store_size(tmp_path, "cifar100-short", 7_000_000, LARGE | {"dccnet_ti_spatial": 62})

    (pair,) = size_pairs(ReportData([tmp_path]))
    compared, answers, *_ = opening(tmp_path)

    assert [small["seeds"] for small, _ in pair.effects] == [5] * 6
    assert "of 7 million parameters" in compared
    assert (
        "DCCNet against DeiT: better (+10.0 points" in answers["How does DCCNet compare at an equal budget?"]
    )
    assert "Does the gate help? (ablation-tuned, 0.2 million parameters)" in answers
    assert answers[PREDICTS].startswith(
        "ablation-tuned and gate-nano against cifar100-short. The same sign at both sizes: 4 of 6 effects."
    )


def test_a_larger_study_with_its_first_seed_alone_leaves_the_opening_as_it_was_and_claims_nothing(tmp_path):
    gate = {"dccnet_nano": 40, "gfnet_nano_res2": 44}
    store_size(tmp_path, "ablation-tuned", 200_000, gate | LEVEL | {"dccnet_nano_res1": 35})
    store_size(tmp_path, "gate-nano", 200_000, dict.fromkeys(load_suite("gate-nano").models, 43) | gate)
    compared, answers, *_ = opening(tmp_path)

    def first_seed(run):
        return LARGE[run.model.name] - abs(run.budget.lr - 1.5e-3) if run.seed == 0 else None

    models = ["dccnet_ti", "gfnet_ti", "deit_ti"]
    store_study(tmp_path, "cifar100-short", first_seed, None, lambda _: {"params": 7_000_000}, models=models)

    source = "cifar100-short, 7 million parameters, incomplete"
    assert "Does the second residual help?" in answers
    assert opening(tmp_path)[:2] == (
        compared,
        answers
        | {
            f"How does DCCNet compare at an equal budget? ({source})": (
                "DCCNet against GFNet: too few seeds to tell (+2.0 points). "
                "DCCNet against DeiT: too few seeds to tell (+10.0 points)."
            ),
            PREDICTS: "ablation-tuned against cifar100-short. The same sign at both sizes: 1 of 2 effects. "
            "None is separable at both, with 5 seeds of the smaller and 1 seed of the larger.",
        },
    )


def test_scores_of_outside_weights_open_a_page_that_has_no_runs(tmp_path):
    score_weights(tmp_path, "deit_ti", "in1k", 72)

    compared, answers, *_ = opening(tmp_path)

    assert compared == "These folders hold no runs, so the only scores are of outside weights."
    assert answers == {OUTSIDE_WEIGHTS: "DeiT-Ti: 72.0% from timm's in1k, against the printed 72.2."}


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
