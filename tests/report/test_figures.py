"""Figures are fit for a paper: their names, their size and their text, whatever a user calls things."""

import re
from itertools import combinations

import pytest
from matplotlib.text import Text

from dccbench.records.scaling import Overrun
from dccbench.records.spectrum import LayerSpectrum, Spectrum
from dccbench.report.evidence import Evidence
from dccbench.report.figures.blocks import blocks_plot
from dccbench.report.figures.gallery import draw_gallery, study_plots
from dccbench.report.figures.labels import fitted, width_inches
from dccbench.report.figures.legend import looks_in
from dccbench.report.figures.looks import OWN_LOOK, USUAL_LOOKS, distinct_looks
from dccbench.report.figures.names import stems
from dccbench.report.figures.scaling import scaling_plots
from dccbench.report.figures.spectrum import spectrum_plots
from dccbench.report.figures.style import house_style
from dccbench.spec.model import ModelSpec, load_model
from dccbench.spec.suite import load_suite
from tests.made_up_runs import spec, store, store_study
from tests.made_up_sweeps import empty_sweep, made_up_sweep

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
        for labels in (axes.texts, axes.get_xticklabels(), axes.get_yticklabels()):
            boxes = [label.get_window_extent() for label in labels]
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
    labels = fitted(["a" * 100 + middle + "z" * 100 for middle in "12"] + ["one two", "one\ttwo"], 1.4)

    assert len(set(labels)) == 4
    assert max(map(width_inches, labels)) <= 1.4


def test_no_two_models_share_a_colour_however_many_there_are():
    usual = USUAL_LOOKS["dccnet_ti"]

    looks = distinct_looks([OWN_LOOK, OWN_LOOK, *[None] * 40, usual, usual])

    assert len({look.colour for look in looks}) == 44
    assert (looks[0], looks[-2]) == (OWN_LOOK, usual)


@pytest.mark.parametrize("suite", ["ablation-nano", "cifar100", "mixers-nano"])
def test_a_suites_models_differ_in_print_too(suite):
    models = load_suite(suite).models

    looks = distinct_looks([USUAL_LOOKS.get(model) for model in models])

    assert len({look.marker for look in looks}) == len(models)


def test_a_grid_with_more_points_than_markers_has_no_two_arms_alike(tmp_path):
    flags = {"models": ["dccnet_nano", "gfnet_nano"], "seeds": "0"}
    store_study(tmp_path, "ablation-nano", top1, grid=["mixup=0,0.2,0.4,0.8", "depth=1,2,3,4"], **flags)
    study = next(study for study in Evidence([tmp_path]).studies if study.record)

    assert len(set(looks_in(study).values())) == 32
    assert_fit_for_a_paper(next(study_plots(study)).figure, inches=6.9)


@pytest.mark.slow
def test_long_and_similar_labels_are_whole_in_every_plot(tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.toml").write_text(f'label = "{LONG}{name}"\narchitecture = "gfnet"')
    flags = {"models": [str(tmp_path / "one.toml"), str(tmp_path / "two.toml"), "dccnet_nano"]}
    flags |= {"seeds": "0,1", "search": ["lr=1e-3,1.1e-3,2e-2"], "grid": ["mixup=0,0.8"]}
    store_study(tmp_path, "ablation-tuned", top1, None, lambda run: {"macs": len(run.model.name)}, **flags)

    plots = list(study_plots(*Evidence([tmp_path]).studies))

    assert [plot.name for plot in plots] == ["ranking", "effects", "accuracy-macs", "search-lr", "grid-mixup"]
    for plot in plots:
        figure = plot.figure
        labels = words(figure.legends[0].get_texts() if figure.legends else figure.axes[0].get_yticklabels())
        assert all(any(LONG + name in label for label in labels) for name in ("one", "two"))
        assert len(set(labels)) == len(labels)
        assert "32 px, 8 epochs" in plot.caption
        assert_fit_for_a_paper(figure)


@pytest.mark.slow
def test_the_gallery_lists_its_files_and_draws_no_single_point(tmp_path):
    models = ["dccnet_nano", "dccnet_nano_r2", "dccnet_nano_r8", "deit_nano"]
    store_study(tmp_path, "ablation-nano", top1, models=models, seeds="0,1")
    store(tmp_path, spec("cifar100", "deit_ti"), 60)
    evidence = Evidence([tmp_path])
    alone, nano = (study.key for study in evidence.studies)

    gallery = draw_gallery(evidence, tmp_path / "figures")

    assert sorted(gallery.files) == sorted((tmp_path / "figures").iterdir())
    assert [path.name for path in gallery.files if path.suffix == ".pdf"] == [
        "ablation-nano-ranking.pdf",
        "ablation-nano-effects.pdf",
        "ablation-nano-effects-does-r-matter.pdf",
        "blocks.pdf",
    ]
    assert (gallery.of_study[alone], list(gallery.of_question)) == ([], [(nano, "Does r matter?")])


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
    assert set(words(axes.texts)) == {"DCC", "Fused attention", mine.label, namesake.label, "N log N", "N²"}
    lines = {line.get_label(): line for line in axes.lines}
    colours = dict(zip(words(axes.texts), (text.get_color() for text in axes.texts), strict=True))
    assert (colours["DCC"], colours[mine.label]) == (lines["dcc"].get_color(), lines["mine"].get_color())
    assert (lines["mine"].is_dashed(), lines["mine"].get_markerfacecolor()) == (True, "none")
    assert not figure.legends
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

    assert main.caption.endswith("Fused attention at 50,176 tokens: out of time (predicted).")
    assert further.caption.endswith("1 point was not measured: DCC at 50,176 tokens (whole model, forward).")
    assert not any(re.search("unfinished|measured", text.get_text()) for text in further.figure.findobj(Text))
    assert_fit_for_a_paper(further.figure, inches=6.9)


@pytest.mark.parametrize(("depth", "inches"), [(4, 3.3), (12, 6.9)])
def test_a_deep_models_spectrum_spans_two_columns(depth, inches):
    layer = LayerSpectrum(grid=(4, 4), real=[range(12)] * 8, imag=[range(12)] * 8)
    record = Spectrum.model_construct(run="run", image=None, layers=[layer] * depth, gates=None)

    (plot,) = spectrum_plots(record)

    assert_fit_for_a_paper(plot.figure, inches)


def test_only_dccnets_block_has_the_gate_and_two_sums():
    figure = blocks_plot().figure
    (axes,) = figure.axes
    places = {text.get_text(): text.get_position()[0] for text in axes.texts}

    sums = [line.get_xdata()[0] for line in axes.lines if line.get_marker() == "+"]

    assert sums == [places["GFNet"], places["DCCNet"], places["DCCNet"]]
    assert [t.get_position()[0] for t in axes.texts if "gate" in t.get_text()] == [places["DCCNet"]]
    assert_fit_for_a_paper(figure)
