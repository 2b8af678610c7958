"""The LaTeX tables, which must go into a two-column paper as they are."""

import re
import subprocess
from collections import defaultdict

import pytest

from dccbench import load_results
from dccbench.records.costs import read_costs
from dccbench.records.probes import bundled_probes
from dccbench.report.audit.table import audit_table
from dccbench.report.data import ReportData
from dccbench.report.tables.latex import to_latex
from dccbench.report.tables.table import NUMBER, Column, Table
from dccbench.spec.model import load_model
from tests.made_up_runs import launch, score, spec, store, store_study, transfer
from tests.support import ROOT, needs_program, succeed

HOSTILE = "=1+1|<b>*x*</b> & 50% #_{\\input{x}}$~^ λ ≥ ąé 研究 🙂 " + "W" * 40
LEVEL = {"dccnet_nano": 40, "gfnet_nano": 45, "deit_nano": 30}
HASH = re.compile(r"\b(?=\d*[a-f])[0-9a-f]{6,}\b")


def top1(run):
    luck = run.seed + run.seed**2 * len(run.model.name) % 3 / 10
    return LEVEL.get(run.model.name, 35) + luck - 100 * abs(run.budget.lr - 2e-3) + 5 * run.budget.mixup


def latex(out, *folders):
    succeed("tables", *folders or [out], "--out", out)
    return {path.stem: path.read_text() for path in (out / "tables").glob("*.tex")}


def bold_rows(source):
    return [line.split(" & ") for line in source.splitlines() if r"\textbf" in line]


def store_seeds(out, scores):
    for model, own in scores.items():
        for seed, each in enumerate(own):
            store(out, spec("cifar100", model, seed), each)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Every kind of study, mark and table at once."""
    out = tmp_path_factory.mktemp("crowded")

    def failing(run):
        return "failed" if (run.model.name, run.seed) == ("deit_nano", 1) else top1(run)

    def changes(run):
        return {
            "launches": [launch(ranks=1 + run.seed % 2)],
            "batch_norm": True,
            "macs": 9 * 10**6,
            "params": 184_000,
        }

    # Not among the published study's learning rates, whose wider search would supersede this one.
    store_study(out, "ablation-tuned", failing, None, changes, search=["lr=1.5e-3,3e-3"], seeds="0,1,2")
    grid = ["mixup=0,0.4,0.8", "weight_decay=0,0.05"]
    store_study(out, "ablation-nano", top1, None, changes, models=list(LEVEL), grid=grid)
    for seed, depth in ((0, 2), (1, 2), (0, 3)):
        run = spec("cifar100", "deit_ti", seed)
        named = {"name": "mine", "label": HOSTILE, "architecture": f"net{depth}"}
        folder = store(
            out, run.model_copy(update={"model": run.model.model_copy(update=named)}), 60, macs=10**8
        )
        score(folder, 50, fingerprint="cd"[seed] * 64)
    store(out, transfer("deit_ti"), 79, macs=10**9)
    latex(out, out, ROOT / "results")
    audit = audit_table(ReportData([out]).protocols, read_costs([]), bundled_probes(), None)
    (out / "tables" / "audit.tex").write_text(to_latex(audit), "utf-8")
    return out, {path.stem: path.read_text("utf-8") for path in (out / "tables").glob("*.tex")}


def test_tables_have_labels_for_names_and_no_hashes(crowded):
    _, sources = crowded

    for name, source in sources.items():
        assert rf"\label{{tab:{name}}}" in source
        assert not re.search(r"resizebox|\\_(nano|ti)\b(?!\.in1k)", source), name
        assert not HASH.search(source), name
    assert "GFNet-nano, two residuals" in sources["ranking"]
    assert "ranks 1 and 2" in sources["summary"]
    assert "v2 (version 2)" in sources["test_sets"]


def test_a_columns_figures_have_one_number_of_decimals(crowded):
    decimals = defaultdict(set)
    # Each row of the audit is another quantity.
    for name, source in ((name, source) for name, source in crowded[1].items() if name != "audit"):
        plain = re.sub(r"\\phantom\{(0+)\}", r"\1", source).replace(r"\textbf{", "")
        for headings, body in re.findall(r"\\toprule\n(.*?)\\midrule\n(.*?)\\bottomrule", plain, re.DOTALL):
            for line in (line for line in body.splitlines() if " & " in line):
                for heading, cell in zip(headings.split(" & "), line.split(" & "), strict=True):
                    if figure := re.match(r"(?:\+|\$-\$)?[\d,]+\.?(\d*)", cell):
                        decimals[name, heading].add(len(figure[1]))

    assert len(decimals) > 50
    assert [column for column, counts in decimals.items() if len(counts) > 1] == []


@pytest.mark.slow
@needs_program("pdflatex")
def test_the_tables_and_figures_fill_a_two_column_paper_without_overflow(crowded, tmp_path):
    out, sources = crowded
    store_study(tmp_path, "ablation-tuned", top1, models=list(LEVEL), search=["lr=1e-3,2e-3"])
    succeed("report", tmp_path, "--figures", tmp_path / "figures")
    figures = sorted((tmp_path / "figures").glob("*.pdf"))
    body = [
        *(rf"\input{{{out}/tables/{name}.tex}} See Table~\ref{{tab:{name}}}.\clearpage" for name in sources),
        *(
            rf"\begin{{figure}}\includegraphics{{{path}}}\caption{{A figure.}}\end{{figure}}"
            for path in figures
        ),
    ]
    # Tables are fitted to the article's own narrow page, and figures to a conference's 3.3 in column.
    body.insert(len(sources), r"\setlength{\textwidth}{6.75in}\setlength{\columnsep}{0.14in}\twocolumn")
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([preamble, *body, r"\end{document}"]))

    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")

    assert figures
    assert done.returncode == 0, done.stdout
    assert re.findall(r"Overfull.*|Float too large.*", done.stdout) == []


@needs_program("pdflatex")
def test_any_character_compiles(tmp_path):
    codes = [*range(0x500), *range(0x1E00, 0x2400), 0x4E2D, 0xFB01, 0x1D6FC, 0x1F642]
    rows = [{"a": "".join(map(chr, codes[at : at + 40]))} for at in range(0, len(codes), 40)]
    body = to_latex(Table("t", "≥ 研", rows, [], [Column("a", heading="研 é")], ["ő ≤ 研"]))
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{body}\\end{{document}}", "utf-8")

    command = ["pdflatex", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")

    assert done.returncode == 0, re.findall(r"^!.*", done.stdout, re.M)
    assert r"\H{o} $\leq$" in body


def test_only_a_wide_table_spans_both_columns_and_a_long_one_is_continued():
    def source(rows, cell):
        return to_latex(
            Table("t", "T", [{"a": f"{cell} {row}"} for row in range(rows)], [], [Column("a", heading="A")])
        )

    assert re.findall(r"begin\{(table\*?)\}", source(3, "short") + source(3, "long " * 20)) == [
        "table",
        "table*",
    ]
    long = source(120, "row")
    assert re.findall(r"label\{(.*)\}", long) == ["tab:t", "tab:t-2", "tab:t-3"]
    assert re.findall(r"row (\d+)", long) == [str(row) for row in range(120)]


def test_a_wrapped_heading_takes_room_from_the_rows():
    def floats(heading):
        return to_latex(Table("t", "T", [{"a": 1}] * 45, [], [Column("a", NUMBER, heading)])).count("label{")

    assert (floats("word"), floats("word " * 6)) == (1, 2)


def test_a_table_that_is_too_wide_repeats_its_names_beside_each_part():
    figures = [Column(str(n), NUMBER, f"N{n}") for n in range(30)]
    row = {"a": "name"} | {str(n): n for n in range(30)}

    source = to_latex(Table("t", "T", [row], [], [Column("a", heading="A"), *figures]))

    assert source.count("name &") == source.count("begin{table*}") > 1
    assert re.findall(r"(\d+)\.00", source) == list(row)[1:]


@pytest.mark.parametrize(
    ("deit", "is_bold"),
    [
        ([70, 71.1, 72], True),
        ([63, 61.5, 63.5], False),  # the highest mean, within the spread
        ([70, 71.1, 72, "failed"], False),
        ([70], False),
    ],
)
def test_the_best_is_bold_only_where_it_is_separable(tmp_path, deit, is_bold):
    store_seeds(tmp_path, {"deit_ti": deit, "swin_t": [60, 61, 62.2], "pvt_t": [50, 51.2, 52]})

    sources = latex(tmp_path)

    for name, label in (("summary", "DeiT-Ti"), ("table2", "DeiT-T")):
        assert [row[0] for row in bold_rows(sources[name])] == [label] * is_bold
        assert ("No mean is bold" in sources[name]) != is_bold


def test_bold_follows_the_adjusted_verdict_and_not_the_interval(tmp_path):
    scores = {"dccnet_ti": [61, 61.5, 60.8], "gfnet_ti": [60, 60, 60], "deit_ti": [60.1, 60, 60]}
    store_seeds(tmp_path, scores)

    comparisons = load_results(tmp_path).comparisons

    assert {(row.low > 0, row.adjusted_verdict) for row in comparisons.itertuples()} == {
        (True, "not separable")
    }
    assert bold_rows(latex(tmp_path)["summary"]) == []


def test_each_study_and_test_set_has_its_own_best(tmp_path):
    for seed in range(3):
        for model, held_out, further in (("dccnet_ti", 70, 40), ("gfnet_ti", 60, 60)):
            score(store(tmp_path, spec("cifar100", model, seed), held_out + seed), further + seed)
            store(tmp_path, spec("cifar100", model, seed, ["epochs=1"]), further / 2 + seed)

    sources = latex(tmp_path)

    assert sorted((row[0], row[-1][0]) for row in bold_rows(sources["summary"])) == [
        ("DCCNet-Ti", "A"),
        ("GFNet-Ti", "B"),
    ]
    assert [row[1] for row in bold_rows(sources["test_sets"])] == ["GFNet-Ti"]


def test_a_users_copy_of_a_bundled_label_is_told_from_the_original(tmp_path):
    copy = load_model("deit_ti", 32).model_copy(update={"name": "mine", "arguments": {"depth": 2}})
    store(tmp_path, spec("cifar100", "deit_ti"), 60)
    store(tmp_path, spec("cifar100", "deit_ti").model_copy(update={"model": copy}), 50)

    assert "DeiT-Ti (mine) against DeiT-Ti &" in latex(tmp_path)["comparisons"]
