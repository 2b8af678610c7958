import shutil

import pytest

from dccbench.spec.model import ModelSpec, load_model
from dccbench.spec.run import CheckpointSpec
from tests.made_up_runs import spec, standard_data, store, store_study, transfer
from tests.support import read_csv, refused, succeed

HOSTILE = "=1+1|<b>*x*</b> & 50% #_{\\input{x}}$~^"


def table(out, name):
    succeed("tables", out)
    return read_csv(out / "tables" / f"{name}.csv")


def paper_tables(out):
    succeed("tables", out)
    return [read_csv(out / "tables" / f"table{number}.csv") for number in (1, 2, 3)]


def filled(out):
    return [{row["method"]: float(row["top1"]) for row in rows if row["top1"]} for rows in paper_tables(out)]


def test_with_no_runs_every_cost_is_measured_and_every_accuracy_is_empty(tmp_path):
    tables = paper_tables(tmp_path)

    assert [[row["method"] for row in rows] for rows in tables] == [
        ["T2T-ViT-7", "DeiT-Ti", "gMLP-Ti", "PiT-Ti", "TNT-Ti", "GFNet-Ti", "LocalViT-T", "ViTAE", "DCCNet"],
        ["DeiT-T", "PVT-T", "Swin-T", "DCCNet"],
        ["r = 8", "r = 16", "r = 32"],
    ]
    for row in (row for rows in tables for row in rows):
        assert all(
            row[key]
            for key in ("params", "gmacs", "fvcore_gmacs", "paper_top1", "paper_params_m", "paper_gflops")
        )
        assert not any(row[key] for key in ("top1", "top5", "seeds"))
    dccnet = tables[0][-1]
    assert (dccnet["params"], dccnet["paper_top1"], dccnet["paper_gflops"]) == ("7708392", "75.5", "1.2")
    assert float(dccnet["gmacs"]) > float(dccnet["gmacs_without_fft"]) == pytest.approx(1.2787, abs=1e-4)
    assert [row["protocol"][:6] for row in tables[1]] == ["32 px,"] * 3 + ["224 px"]


def test_full_runs_fill_their_own_tables_rows(tmp_path):
    pretraining = spec("imagenet", "dccnet_ti")
    store(tmp_path, pretraining, 70)
    store(tmp_path, spec("imagenet", "dccnet_ti", seed=1), 72)
    store(tmp_path, spec("cifar100", "deit_ti"), 60)
    store(tmp_path, spec("cifar100", "dccnet_ti"), 61)
    store(tmp_path, spec("cifar100-finetune", "dccnet_ti", init=pretraining), 80)

    assert filled(tmp_path) == [
        {"DCCNet": 71},
        {"DeiT-T": 60, "DCCNet": 80, "DCCNet (not in the paper)": 61},
        {"r = 16": 71},
    ]
    row = read_csv(tmp_path / "tables" / "table1.csv")[-1]
    assert (row["seeds"], row["top1_std"], row["top5"]) == ("2", "1.414214", "86.0")
    assert (
        "| DCCNet | 71.00 ± 1.41 | 86.00 | 2 | 7.71 | 1.291 | 1.279 | 75.5 |"
        in (tmp_path / "tables" / "table1.md").read_text()
    )


def test_transfer_runs_add_rows_that_name_their_budget_and_weights(tmp_path):
    for run, top1 in ((transfer("deit_ti"), 40), (transfer("deit_ti", 1), 42), (transfer("swin_t"), 50)):
        store(tmp_path, run, top1)

    *printed, deit, swin = table(tmp_path, "table2")

    assert [row["top1"] for row in (*printed, deit, swin)] == ["", "", "", "", "41.0", "50.0"]
    assert (deit["model"], deit["paper_top1"], deit["unlike"]) == ("deit_ti", "", "")
    assert deit["protocol"].endswith("published ImageNet weights for 1 epoch, batch 64, lr 0.0002")
    assert float(deit["gmacs"]) > 1 > float(printed[0]["gmacs"])
    assert "timm's deit_ti.in1k, swin_t.in1k" in (tmp_path / "tables" / "table2.md").read_text()
    assert [row["unlike"] for row in read_csv(tmp_path / "tables" / "comparisons.csv")] == [""]

    store(tmp_path, transfer("swin_t", 1, sha256="1"), 50)
    assert "Swin-T's published weights" in table(tmp_path, "table2")[-1]["unlike"]


def test_a_tuned_study_at_the_papers_size_adds_rows_that_name_its_budget(tmp_path):
    def top1(run):
        return {"dccnet_ti": 50, "deit_ti": 40}.get(run.model.name) if run.seed < 2 else None

    store_study(tmp_path, "cifar100-short", top1)
    store_study(tmp_path, "ablation-tuned", lambda run: 30, models=["dccnet_nano"], seeds="0")

    *printed, dccnet, deit = table(tmp_path, "table2")

    assert [row["top1"] for row in (*printed, dccnet, deit)] == ["", "", "", "", "50.0", "40.0"]
    assert dccnet["protocol"] == "cifar100-short: 32 px, from scratch, 8 epochs, bf16, learning rate tuned"
    # The paper's DCCNet was fine-tuned, so its score does not stand beside this one.
    assert (dccnet["paper_top1"], deit["paper_top1"], deit["seeds"], deit["missing"]) == (
        "",
        "67.59",
        "2",
        "1",
    )
    assert "It is incomplete." in (tmp_path / "tables" / "table2.md").read_text()


def test_a_shortened_imagenet_study_stands_beside_the_papers_figures_and_fills_none_of_its_rows(tmp_path):
    store(tmp_path, spec("imagenet", "dccnet_ti", settings=["epochs=30"]), 60)

    *printed, short = table(tmp_path, "table1")

    assert {row["top1"] for row in printed} == {""}
    assert (short["model"], short["top1"], short["paper_top1"]) == ("dccnet_ti", "60.0", "75.5")
    assert short["protocol"].startswith("imagenet: 224 px, from scratch, 30 epochs, bf16")
    assert short["protocol"] in (tmp_path / "tables" / "table1.md").read_text()


@pytest.mark.parametrize(
    ("settings", "end"),
    [
        (["epochs=30"], "30 epochs, bf16, learning rate 0.001"),
        (["epochs=30", "batch_size=256"], "learning rate 0.001, batch_size = 256"),
        (["mixup=0"], "300 epochs, bf16, learning rate 0.001, mixup = 0"),
    ],
)
def test_a_row_under_another_budget_names_all_that_it_changed(tmp_path, settings, end):
    store(tmp_path, spec("imagenet", "dccnet_ti", settings=settings), 60)

    assert table(tmp_path, "table1")[-1]["protocol"].endswith(end)


def test_a_search_that_was_widened_for_one_model_gives_rows_that_name_their_values(tmp_path):
    store_study(
        tmp_path, "cifar100-short", lambda _: 50, models=["dccnet_ti", "deit_ti"], search=["lr=1e-3,2e-3"]
    )
    store_study(tmp_path, "cifar100-short", lambda _: 50, models=["dccnet_ti"], search=["lr=1e-3,2e-3,4e-3"])

    rows = [row for row in table(tmp_path, "table2") if row["top1"] and row["model"] == "dccnet_ti"]

    assert {row["protocol"].rpartition(", ")[2] for row in rows} == {
        "learning rate (0.001/0.002) tuned",
        "learning rate (0.001/0.002/0.004) tuned",
    }


def changed(value, **changes):
    return value.model_copy(update=changes)


@pytest.mark.parametrize(
    "run",
    [
        spec("cifar100", "deit_ti", settings=["epochs=99"]),
        spec("cifar100", "deit_ti", settings=["mixup=0"]),
        spec("cifar100", "deit_ti", data=changed(standard_data("cifar100"), fingerprint="altered")),
        spec("imagenet", "deit_ti", data=changed(standard_data("imagenet"), train_images=1_281_166)),
        spec("imagenet", "deit_ti", data=standard_data("cifar100")),
        changed(spec("cifar100", "deit_ti"), model=ModelSpec(name="timm", label="timm", architecture="timm")),
        spec("cifar100", "deit_ti", init=CheckpointSpec(name="x.pth", sha256="0")),
        spec("cifar100-transfer", "deit_ti"),
        spec("cifar100-transfer", "deit_ti", init=CheckpointSpec(name="x.pth", sha256="0")),
        transfer("deit_ti", settings=["epochs=2"]),
        spec("cifar100", "deit_ti", init=transfer("deit_ti").init),
        spec("cifar100-finetune", "dccnet_ti"),
        spec("cifar100-finetune", "dccnet_ti", init=CheckpointSpec(name="x.pth", sha256="0")),
        spec("cifar100-finetune", "dccnet_ti", init=spec("imagenet", "dccnet_ti", settings=["epochs=1"])),
    ],
)
def test_any_other_run_is_in_the_summary_alone(tmp_path, run):
    store(tmp_path, run, 50)
    assert filled(tmp_path) == [{}, {}, {}]
    assert [row["top1"] for row in read_csv(tmp_path / "tables" / "summary.csv")] == ["50.0"]


def test_a_users_model_gets_a_row_of_its_own_even_under_a_bundled_name(tmp_path):
    for suite, settings in (("imagenet", []), ("cifar100", []), ("cifar100", ["epochs=1"])):
        model = changed(load_model("deit_ti", 32), arguments={"depth": 2}, label="Mine")
        store(tmp_path, changed(spec(suite, "deit_ti", settings=settings), model=model), 50, params=7)

    assert filled(tmp_path) == [{"Mine (not in the paper)": 50}] * 2 + [{}]
    row = read_csv(tmp_path / "tables" / "table2.csv")[-1]
    assert (row["protocol"], row["params"], row["paper_top1"]) == ("32 px, from scratch", "7", "")


def test_budgets_and_precisions_are_never_averaged_or_mixed_in_a_table(tmp_path):
    store(tmp_path, spec("cifar100", "deit_ti", 0), 60)
    store(tmp_path, spec("cifar100", "deit_ti", 1), 62)
    store(tmp_path, spec("cifar100", "deit_ti", 2), 50, precision="fp16")
    store(tmp_path, spec("cifar100", "deit_ti", 3, ["epochs=1"]), 10)

    assert sorted(float(row["top1"]) for row in table(tmp_path, "summary")) == [10, 50, 61]
    assert filled(tmp_path)[1] == {"DeiT-T": 61}
    assert "another precision or copy of the data: 1 run" in (tmp_path / "tables" / "table2.md").read_text()


def test_failed_and_unfinished_seeds_are_shown(tmp_path):
    for seed, top1 in enumerate([70, "failed", "unfinished"]):
        store(tmp_path, spec("cifar100", "deit_ti", seed), top1)

    for row in (table(tmp_path, "summary")[0], table(tmp_path, "table2")[0]):
        assert [row[key] for key in ("top1", "top1_std", "seeds", "failed", "unfinished")] == [
            "70.0",
            "",
            "1",
            "1",
            "1",
        ]
    assert "70.00 § | 85.00 § | 1 (1 failed, 1 unfinished)" in (tmp_path / "tables" / "table2.md").read_text()


def test_folders_merge_and_a_run_in_both_counts_once(tmp_path):
    for folder, seed, top1 in (("a", 0, 60), ("a", 1, "failed"), ("b", 0, 99), ("b", 1, 70)):
        store(tmp_path / folder, spec("cifar100", "deit_ti", seed), top1)

    done = succeed("tables", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "both")

    (row,) = read_csv(tmp_path / "both" / "tables" / "summary.csv")
    assert (row["top1"], row["seeds"], row["failed"]) == ("65.0", "2", "0")
    assert "with another score" in done.err


def test_one_seed_from_two_starting_points_is_not_two_seeds(tmp_path):
    for source_seed in (0, 1):
        store(
            tmp_path,
            spec("cifar100-finetune", "dccnet_ti", init=spec("imagenet", "dccnet_ti", source_seed)),
            80,
        )
    assert [row["seeds"] for row in table(tmp_path, "summary")] == ["1"]
    assert "repeats a seed" in succeed("tables", tmp_path).err


@pytest.fixture
def hostile(tmp_path):
    run = spec("cifar100", "deit_ti")
    for name in (HOSTILE, "001234e5", "None", "[red]a\nb"):
        store(tmp_path, changed(run, suite=name, model=changed(run.model, name=name, label=name)), 60)
    return succeed("tables", tmp_path).out, tmp_path / "tables"


def test_users_text_stays_text(hostile):
    printed, folder = hostile

    assert [row["model"] for row in read_csv(folder / "summary.csv")] == [
        "001234e5",
        f"'{HOSTILE}",
        "None",
        "[red]a b",
    ]
    assert r"| =1+1\|\<b\>\*x\*\</b\> \& 50% #\_{\\input{x}}\$\~^ |" in (folder / "summary.md").read_text()
    assert "[red]a b" in printed


def test_it_names_only_what_it_wrote(tmp_path):
    store(tmp_path / "a", spec("cifar100", "deit_ti"), 60)
    (tmp_path / "b").mkdir()

    printed = succeed("tables", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "c").out

    assert [word for word in printed.split() if str(tmp_path) in word] == [str(tmp_path / "c" / "tables")]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "not a whole dccbench record"),
        (lambda text: "[]", "not a whole dccbench record"),
        (lambda text: text.replace('"top1": 60.0', '"top1": NaN'), "damaged at top1"),
        (lambda text: text.replace('"format_version": ', '"format_version": 9'), "Upgrade dccbench"),
    ],
)
def test_a_damaged_record_is_named_and_the_old_tables_are_kept(tmp_path, damage, message):
    record = store(tmp_path, spec("cifar100", "deit_ti"), 60) / "result.json"
    before = table(tmp_path, "summary")
    record.write_text(damage(record.read_text()))

    refusal = refused("tables", tmp_path)

    assert str(record) in refusal
    assert message in refusal
    assert read_csv(tmp_path / "tables" / "summary.csv") == before


def test_a_folder_one_level_too_deep_is_explained(tmp_path):
    folder = store(tmp_path, spec("cifar100", "deit_ti"), 60)
    for inner in (folder, folder.parent):
        assert "the folder that holds runs/" in refused("tables", inner)
    shutil.copytree(folder, folder.with_name(folder.name + " copy"))
    (tmp_path / "runs" / ".DS_Store").touch()
    assert [row["seeds"] for row in table(tmp_path, "summary")] == ["1"]
