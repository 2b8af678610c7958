"""Figures are fit for a paper: their names, their size and their text, whatever a user calls things."""

import re
from itertools import combinations

import pytest
from matplotlib.text import Text

from dccbench.records.curve import CurvePoint, write_curve
from dccbench.records.formats import Hardware
from dccbench.records.scaling import Overrun
from dccbench.records.spectrum import LayerSpectrum, Spectrum
from dccbench.report.figures.gallery import stems
from dccbench.report.figures.scaling import scaling_plots
from dccbench.report.figures.series import CUSTOM_STYLE, USUAL_STYLES, distinct_styles
from dccbench.report.figures.spectrum import spectrum_plots
from dccbench.report.figures.style import fitted, house_style, width_inches
from dccbench.spec.model import ModelSpec, load_model
from dccbench.spec.suite import load_suite
from tests.made_up_runs import launch, spec, store, store_study
from tests.made_up_sweeps import empty_sweep, made_up_sweep
from tests.report_views import labels, plots
from tests.support import succeed

LONG = "_A windowed Fourier mixer with a learned $gate$ and a rather long name, variant "


@pytest.fixture(autouse=True)
def _in_house_style():
    with house_style():
        yield


def top1(run):
    return 30 + len(run.model.name) + run.seed**2 * len(run.model.name) % 5 / 10 + run.budget.mixup


def words(texts):
    return [" ".join(text.get_text().split()) for text in texts]


def assert_fit_for_a_paper(figure, inches=3.3):
    figure.draw_without_rendering()
    drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert (width, figure.get_suptitle()) == (inches, "")
    assert height < 9
    assert max(-drawn.x0, -drawn.y0, drawn.x1 - width, drawn.y1 - height) < 0.01
    assert {text.get_fontsize() for text in figure.findobj(Text) if text.get_text()} <= {7, 8}
    for axes in figure.axes:
        assert not axes.get_title("left") or len(figure.axes) > 1
        assert not any(legend.get_window_extent().overlaps(axes.get_tightbbox()) for legend in figure.legends)
        for texts in (axes.texts, axes.get_xticklabels(), axes.get_yticklabels()):
            boxes = [label.get_window_extent() for label in texts]
            assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_names_say_only_what_tells_two_apart():
    assert stems(
        [
            ("demo", ["digits", "3 epochs", "fp32"]),
            ("cifar100", ["32 px", "lr = 0.001", "fp32"]),
            ("cifar100", ["32 px", "lr = 0.002", "fp32"]),
            ("../My Süite", ["a"]),
            ("my/suite", ["a"]),
            ("研究", []),
            ("x" * 300, []),
        ]
    ) == ["demo", "cifar100-lr-0_001", "cifar100-lr-0_002", "my-suite", "my-suite-2", "study", "x" * 60]


def test_labels_that_would_read_alike_are_told_apart():
    found = fitted(["a" * 100 + middle + "z" * 100 for middle in "12"] + ["one two", "one\ttwo"], 1.4)

    assert len(set(found)) == 4
    assert max(map(width_inches, found)) <= 1.4


def test_no_two_models_share_a_colour_however_many_there_are():
    usual = USUAL_STYLES["dccnet_ti"]

    looks = distinct_styles([CUSTOM_STYLE, CUSTOM_STYLE, *[None] * 40, usual, usual])

    assert len({look.colour for look in looks}) == 44
    assert (looks[0], looks[-2]) == (CUSTOM_STYLE, usual)


@pytest.mark.parametrize("suite", ["ablation-nano", "cifar100", "mixers-nano"])
def test_a_suites_models_differ_in_print_too(suite):
    models = load_suite(suite).models

    looks = distinct_styles([USUAL_STYLES.get(model) for model in models])

    assert len({look.marker for look in looks}) == len(models)


def test_a_grid_with_more_points_than_markers_has_no_two_arms_alike(tmp_path):
    flags = {"models": ["dccnet_nano", "gfnet_nano"], "seeds": "0"}
    store_study(tmp_path, "ablation-nano", top1, grid=["mixup=0,0.2,0.4,0.8", "depth=1,2,3,4"], **flags)
    figure = plots(tmp_path)["ranking"].figure

    points = [line for line in figure.axes[0].lines if len(line.get_xdata()) == 1]
    assert len({(line.get_color(), line.get_marker()) for line in points}) == 32
    assert_fit_for_a_paper(figure, inches=6.9)


@pytest.mark.parametrize(("device", "speeds"), [("cpu", {100, 200, 300}), ("cuda", {100, 200})])
def test_runs_that_took_turns_on_a_gpu_have_no_speed_in_the_plot(tmp_path, device, speeds):
    speed_and_jobs = {"dccnet_nano": (100, 1), "gfnet_nano": (200, 1), "deit_nano": (300, 4)}
    hardware = Hardware(device=device, name="made up", ranks=1, threads=1, platform="")

    def timed(run):
        speed, jobs = speed_and_jobs[run.model.name]
        own = launch().model_copy(update={"hardware": hardware, "runs_at_once": jobs})
        return {"images_per_second": speed, "launches": [own]}

    store_study(tmp_path, "ablation-nano", top1, None, timed, models=list(speed_and_jobs), seeds="0")
    plot = plots(tmp_path)["accuracy-throughput"]

    assert {x for line in plot.figure.axes[0].lines for x in line.get_xdata()} == speeds
    assert ("beside other runs on a GPU: DeiT-nano" in plot.caption) == (device == "cuda")


@pytest.mark.slow
def test_long_and_similar_labels_are_whole_in_every_plot(tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.toml").write_text(f'label = "{LONG}{name}"\narchitecture = "gfnet"')
    flags = {"models": [str(tmp_path / "one.toml"), str(tmp_path / "two.toml"), "dccnet_nano"]}
    flags |= {"seeds": "0,1", "search": ["lr=1e-3,1.1e-3,2e-2"], "grid": ["mixup=0,0.8"]}
    store_study(tmp_path, "ablation-tuned", top1, None, lambda run: {"macs": len(run.model.name)}, **flags)

    found = plots(tmp_path)

    assert list(found) == ["ranking", "accuracy-macs", "search lr", "grid mixup", "effects"]
    assert "32 px, 8 epochs" in found["ranking"].caption
    for plot in found.values():
        shown = labels(plot)
        assert all(any(LONG + name in label for label in shown) for name in ("one", "two"))
        assert len(set(shown)) == len(shown)
        assert_fit_for_a_paper(plot.figure)


@pytest.mark.slow
def test_no_single_point_is_drawn_and_diagnostic_curves_are_written_on_request(tmp_path):
    models = ["dccnet_nano", "dccnet_nano_r2", "dccnet_nano_r8", "deit_nano"]
    store_study(tmp_path, "ablation-nano", top1, models=models, seeds="0,1")
    points = [CurvePoint(step=step, epoch=1, loss=4, lr=1, grad_norm=2) for step in (1, 2)]
    write_curve(store(tmp_path, spec("cifar100", "deit_ti"), 60), points)

    def exported(*flags):
        succeed("report", tmp_path, "--figures", tmp_path / "figures", *flags)
        return {path.stem for path in tmp_path.glob("figures/*.pdf")}

    usual = exported()

    assert usual == {
        *("ablation-nano-ranking", "ablation-nano-effects", "ablation-nano-effects-does-r-matter"),
        *("cifar100-curves-loss", "blocks"),
    }
    more = exported("--diagnostics", "--study", "cifar100") - usual
    assert more == {"cifar100-curves-grad-norm", "cifar100-curves-lr"}


def sweep_with(*models):
    """Each takes exactly DCC's time."""
    record = made_up_sweep()
    dcc = [point for point in record.points if point.mixer == "dcc"]
    more = [point.model_copy(update={"mixer": model.name}) for model in models for point in dcc]
    return record.model_copy(
        update={"subjects": empty_sweep(*models).subjects, "points": (*record.points, *more)}
    )


def test_the_main_scaling_plot_names_few_lines_and_always_the_users():
    mine = ModelSpec(name="mine", label=LONG + "one", architecture="own_mixer")
    namesake = ModelSpec(name="fnet_ti", label=LONG + "two", architecture="pooling")

    figure = next(scaling_plots(sweep_with(mine, namesake, load_model("pooling_ti", 224)))).figure

    (axes,) = figure.axes
    (legend,) = figure.legends
    colours = {
        name: line.get_color() for name, line in zip(words(legend.texts), legend.get_lines(), strict=True)
    }
    assert set(colours) == {"DCC", "Fused attention", mine.label, namesake.label}
    lines = {line.get_label(): line for line in axes.lines}
    assert (colours["DCC"], colours[mine.label]) == (lines["dcc"].get_color(), lines["mine"].get_color())
    assert (lines["mine"].is_dashed(), lines["mine"].get_markerfacecolor()) == (True, "none")
    assert_fit_for_a_paper(figure)


def test_a_caption_names_the_points_that_its_own_plot_lacks():
    record, overrun = made_up_sweep(), Overrun(limit="out_of_time", basis="predicted")
    points = [
        point.model_copy(update={"measured": None, "overrun": overrun})
        if point.place == ("attention", "mixer", "forward", 50176)
        else point
        for point in record.points
        if point.place != ("dcc", "model", "forward", 50176)
    ]

    main, further, *_ = scaling_plots(record.model_copy(update={"points": tuple(points)}))

    assert ("grey strip" in main.caption, "Not measured" in main.caption) == (True, False)
    assert labels(main)[-1] == "First out of time (hollow: predicted)"
    assert further.caption.endswith("Not measured: DCC at 50,176 tokens (whole model, forward).")
    assert not any(re.search("unfinished|measured", text.get_text()) for text in further.figure.findobj(Text))
    assert_fit_for_a_paper(further.figure, inches=6.9)


@pytest.mark.parametrize(("depth", "inches"), [(4, 3.3), (12, 6.9)])
def test_a_deep_models_spectrum_spans_two_columns(depth, inches):
    layer = LayerSpectrum(grid=(4, 4), real=[range(12)] * 8, imag=[range(12)] * 8)
    record = Spectrum.model_construct(run="run", image=None, layers=[layer] * depth, gates=None)

    (plot,) = spectrum_plots(record)

    assert_fit_for_a_paper(plot.figure, inches)


def test_many_mixers_are_split_among_plots_that_each_have_fused_attention():
    others = [load_model(f"{name}_ti", 224) for name in ("pooling", "fnet", "afno")]

    found = {plot.name: plot for plot in scaling_plots(sweep_with(*others))}

    assert labels(found["scaling_macs"]) == ["DCC", "Global filter", "Fused attention", "Naive attention"]
    assert labels(found["scaling_macs-2"]) == ["Pooling-Ti", "FNet-Ti", "AFNO-Ti", "Fused attention"]
