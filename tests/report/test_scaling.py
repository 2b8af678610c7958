import math
import re
import subprocess
import sys

import pytest
from scipy import optimize

from dccbench.records.scaling import PAPER_MIXERS, Scaling
from dccbench.report.data import ReportData
from dccbench.report.figures.scaling import scaling_plots
from dccbench.report.files import write_files
from dccbench.report.scaling.curves import fit_curve
from dccbench.report.scaling.findings import scaling_findings, speed_answers, write_scaling
from dccbench.report.scaling.tables import forward_times_tables, scaling_tables
from dccbench.report.scaling.words import conditions_text
from dccbench.report.tables.latex import to_latex
from tests.made_up_sweeps import LAWS, SIDES, empty_sweep, made_up_sweep
from tests.support import FIXTURES, ROOT, needs_program, read_csv


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    out = tmp_path_factory.mktemp("scaling")
    record = made_up_sweep()
    record.write(out)
    write_scaling(record, out)
    return out


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.slow
def test_the_csv_has_one_row_for_each_mixer_and_size(written):
    listed = read_csv(written / "scaling.csv")
    rows = {(row["mixer"], int(row["tokens"])): row for row in listed}

    assert list(listed[0])[:6] == ["mixer", "tokens", "batch", "latency_ms", "peak_mib", "macs"]
    assert len(listed) == len(rows) == len(PAPER_MIXERS) * len(SIDES)
    timed = rows["attention", 400]
    assert [float(timed[key]) for key in ("latency_ms", "train_latency_ms", "peak_mib")] == [1.6, 4.8, 2.4]
    assert (timed["status"], timed["batch"], timed["image_size"]) == ("ok", "2", "320")
    for tokens, basis in ((12544, "observed"), (50176, "smaller_size_failed")):
        row = rows["attention_naive", tokens]
        assert [row[key] for key in ("latency_ms", "peak_mib", "status", "basis")] == [
            "",
            "",
            "out_of_memory",
            basis,
        ]
        assert row["macs"] == rows["attention", tokens]["macs"]
    whole = read_csv(written / "tables" / "scaling_model.csv")
    assert float(whole[0]["latency_ms"]) == pytest.approx(12 * float(listed[0]["latency_ms"]), rel=1e-5)


@pytest.mark.slow
def test_the_record_alone_gives_the_same_bytes_without_torch(written, tmp_path):
    program = (
        "import sys; from pathlib import Path; sys.modules['torch'] = None\n"
        "from dccbench.records.scaling import Scaling\n"
        "from dccbench.report.scaling.findings import write_scaling\n"
        "record = Scaling.read(Path(sys.argv[1])); record.write(Path(sys.argv[2]))\n"
        "write_scaling(record, Path(sys.argv[2]))"
    )
    subprocess.run([sys.executable, "-c", program, written, tmp_path], cwd=ROOT, check=True)

    assert files(tmp_path) == files(written)
    assert {path.suffix for path in written.glob("figures/[!.]*")} == {".png", ".pdf"}


@pytest.mark.slow
def test_the_fits_and_the_crossover_recover_the_laws(written):
    def headline(name):
        rows = read_csv(written / "tables" / name)
        return {
            row["mixer"]: row
            for row in rows
            if (row["scope"], row["mode"], row.get("quantity", "time")) == ("mixer", "forward", "time")
        }

    fits, races = headline("scaling_fits.csv"), headline("scaling_crossovers.csv")

    assert [fits[mixer]["best_law"] for mixer in PAPER_MIXERS] == 3 * ["N log N"] + 2 * ["N²"]
    assert float(fits["attention"]["exponent"]) == pytest.approx(2)
    assert fits["attention_naive"]["to_tokens"] == "6400"
    crossing = optimize.brentq(lambda n: LAWS["dcc"](n) - LAWS["attention"](n), 196, 50176)
    assert float(races["dcc"]["crossover_tokens"]) == pytest.approx(crossing, rel=0.01)
    assert races["attention_naive"]["crossover_tokens"] == ""


def test_findings_follow_the_numbers():
    usual, slow = (
        " ".join(scaling_findings(made_up_sweep(**laws))) for laws in ({}, {"dcc": lambda n: n**2})
    )

    assert "DCC is faster from about 1,500 tokens (between 784 and 1,600)" in usual
    assert "out of memory (observed) at 12,544 tokens" in usual
    assert "DCC is slower at every size timed" in slow
    assert "DCC alone: from 3,136 to 50,176 tokens, forward time grows with exponent 2.00" in slow


@pytest.mark.parametrize(
    ("precision", "onednn_linear", "caveat"),
    [("fp32", False, None), ("fp32", True, "AVX-512 unused"), ("bf16", True, "slow backward pass")],
)
def test_the_conditions_say_what_slows_attention(precision, onednn_linear, caveat):
    record = made_up_sweep()
    hardware = record.hardware.model_copy(update={"instructions": "AVX512", "onednn_linear": onednn_linear})
    settings = record.settings.model_copy(update={"precision": precision})

    said = conditions_text(record.model_copy(update={"hardware": hardware, "settings": settings}))

    assert "(CPU, AVX512, " in said
    assert re.findall("AVX-512 unused|slow backward pass", said) == [caveat] * bool(caveat)


def test_a_lead_within_the_spread_is_no_lead_and_no_crossover():
    def said(factor):
        return " ".join(scaling_findings(made_up_sweep(dcc=lambda n: LAWS["attention"](n) * factor(n))))

    assert "DCC is level at every size timed" in said(lambda n: 1.05 if n < 1000 else 0.95)
    assert "DCC is faster or level at every size timed" in said(lambda n: 1.05 if n < 1000 else 0.5)


def test_a_fit_keeps_to_the_last_back_end_or_says_that_it_could_not():
    def stepped(limit):
        return made_up_sweep(
            lambda n: "fft" if n > limit else "matmul", dcc=lambda n: n if n > limit else n / 5
        )

    fit = fit_curve(stepped(6400), "dcc", "mixer", "forward", "time")

    assert (fit.tokens, fit.backends) == ((12544, 25600, 50176), ("fft",))
    assert fit.exponent == pytest.approx(1)
    assert "The fit spans the back ends matmul and fft" in scaling_findings(stepped(12544))[1]


def plot_of(record, name):
    return next(plot for plot in scaling_plots(record) if plot.name == name)


def test_plots_are_log_log_with_slopes_limits_and_hardware():
    plot = plot_of(made_up_sweep(), "scaling_time_all")

    assert {(axes.get_xscale(), axes.get_yscale()) for axes in plot.figure.axes} == {("log", "log")}
    assert "Made-up CPU" in plot.caption
    axes = plot.figure.axes[0]
    assert [label.get_text() for label in axes.texts] == ["N", "N log N", "N²"]
    *_, quadratic = (line for line in axes.lines if line.get_linestyle() == ":")
    tokens, heights = quadratic.get_data()
    assert math.log(heights[-1] / heights[0], tokens[-1] / tokens[0]) == pytest.approx(2)
    assert [line.get_xdata()[0] for line in axes.lines if "out of memory" in line.get_label()] == [12544]


def test_a_sweep_stopped_before_its_first_point_is_still_reported(tmp_path):
    record = empty_sweep()
    write_files(tmp_path / "figures", {"scaling_time.png": b"an earlier sweep's"})
    (tmp_path / "figures" / "scaling_mine.png").touch()

    write_scaling(record, tmp_path)

    assert [len(table.rows) for table in scaling_tables(record)] == [0, 0, 0, 0]
    assert "unfinished: 0 of 162 points" in scaling_findings(record)[0]
    assert [path.name for path in tmp_path.glob("figures/[!.]*")] == ["scaling_mine.png"]


@needs_program("pdflatex")
def test_the_tables_compile(tmp_path):
    body = "".join(map(to_latex, scaling_tables(made_up_sweep())))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{body}\\end{{document}}")

    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, capture_output=True, input=b""
    )

    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_the_fullest_of_several_sweeps_is_used(written, tmp_path):
    made_up_sweep(sides=SIDES[:3]).write(tmp_path)

    assert ReportData([tmp_path, written]).sweep.settings.sides == SIDES


def test_a_sweep_of_one_model_beside_fused_attention_is_reported_and_audits_nothing(with_models, tmp_path):
    kept = ("attention", "windows")
    subjects = tuple(each for each in with_models.subjects if each.name in kept)
    points = tuple(each for each in with_models.points if each.mixer in kept)
    (record := with_models.model_copy(update={"subjects": subjects, "points": points})).write(tmp_path)

    (table,) = forward_times_tables(record)

    assert [column.heading for column in table.columns] == ["Tokens", "4×4 windows", "Fused attention"]
    assert len(list(scaling_plots(record))) == 5
    assert "DCC" not in " ".join([*scaling_findings(record), *speed_answers(record)])
    assert ReportData([tmp_path]).sweep_of_dcc is None


def test_a_version_1_record_opens():
    record = Scaling.read(FIXTURES / "v1" / "scaling")

    assert record.finished
    assert record.mixers() == ["dcc", "dcc_fft", "global_filter", "attention", "attention_naive"]
    assert all(table.cells() for table in scaling_tables(record))
    assert record.hardware.name in scaling_findings(record)[0]


@pytest.fixture(scope="module")
def with_models():
    return Scaling.read(FIXTURES / "scaling-v2")


def test_a_version_2_record_opens_with_its_own_mixers(with_models):
    alone, _, fits, races = scaling_tables(with_models)
    rows = {(row["mixer"], row["tokens"]): row for row in alone.rows}
    said = " ".join(scaling_findings(with_models))

    assert with_models.finished
    assert with_models.mixers()[5:] == ["pooling_nano", "windows"]
    assert [rows["windows", n]["status"] for n in (196, 400, 784)] == ["failed", "ok", "ok"]
    assert "windows.py, line" in rows["windows", 196]["reason"]
    assert {row["label"] for row in races.rows} >= {"Pooling-nano", "4×4 windows"}
    assert "4×4 windows alone: the forward pass failed at 196 tokens: windows.py" in said
    assert "later launch than the others, so perhaps under another load: 4×4 windows." in said
    assert ("pooling_nano", "mixer", "macs") not in {
        (r["mixer"], r["scope"], r["quantity"]) for r in fits.rows
    }


def test_the_answer_names_the_users_mixers_and_dcc_alone(with_models):
    said = [re.search(r"forward\), (.+?) is ", each)[1] for each in speed_answers(with_models)]

    assert said == ["4×4 windows", "DCC"]


def test_a_count_that_is_not_plain_is_marked_in_the_table_and_the_plot(with_models):
    alone, *_ = scaling_tables(with_models)
    legend = plot_of(with_models, "scaling_macs-2").figure.legends[0]

    marked = {cells[0] for cells in alone.cells() if cells[3].endswith("*")}
    assert marked == {"Pooling-nano", "4×4 windows"}
    assert "* 4×4 windows's MACs at 784 tokens: incomplete, without linalg_matrix_exp" in " ".join(
        alone.notes
    )
    labels = [text.get_text() for text in legend.get_texts()]
    assert labels == ["Pooling-nano*", "4×4 windows*", "Fused attention"]
    assert len({line.get_color() for line in legend.get_lines()}) == len(labels)
