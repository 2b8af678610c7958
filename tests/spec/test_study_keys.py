"""`extends`, arms, `[grid]` and `[search]`, as a suite's file and its flags give them."""

import pytest

from dccbench.errors import InputError
from dccbench.spec.request import RunRequest, from_keywords
from dccbench.spec.suite import load_suite


@pytest.fixture
def suite(tmp_path):
    def load(text, name="mine", **flags):
        path = tmp_path / f"{name}.toml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return load_suite(str(path), **flags)

    return load


def test_extends_changes_the_budget_key_by_key_and_replaces_the_rest(suite):
    mine = suite('extends = "cifar100"\nseeds = [7]\n[budget]\nepochs = 10\nmixup = 0')
    assert mine.budget == load_suite("cifar100", settings=["epochs=10", "mixup=0"]).budget
    assert (mine.budget.warmup_epochs, mine.seeds, mine.name) == (0.5, (7,), "mine")
    assert mine.models == load_suite("cifar100").models


def test_an_inherited_path_is_relative_to_the_file_that_gave_it(suite, tmp_path):
    suite(
        'extends = "demo"\ndata = "images"\nmodels = ["net.toml"]\nmatch = {macs = "big.toml"}', "base/base"
    )
    mine = suite('extends = "base/base.toml"')
    assert (mine.data, *mine.models, mine.match_entry.model) == tuple(
        str(tmp_path / "base" / name) for name in ("images", "net.toml", "big.toml")
    )


def test_an_inherited_search_can_be_changed_moved_or_turned_off(suite):
    rates = load_suite("ablation-tuned").search.axes
    changed = suite('extends = "ablation-tuned"\n[search]\nvalidation = 0.2').search
    assert (changed.axes, changed.validation) == (rates, 0.2)
    moved = suite('extends = "ablation-tuned"\n[grid]\nlr = [0.01]')
    assert (moved.search, moved.grid) == (None, {"lr": (0.01,)})
    assert suite('extends = "ablation-tuned"\n[search]').search is None
    assert load_suite("ablation-tuned", settings=["lr=0.01"]).search is None


@pytest.mark.parametrize(
    "typed", ["lr=1e-3,1e-2", "lr = 0.01, .001,", "budget.lr=[1e-2, 1e-3]", "lr=1e-3,0.001,1e-2"]
)
def test_an_axis_is_the_same_however_it_is_typed(typed):
    assert load_suite("demo", grid=[typed]).grid == {"lr": (0.001, 0.01)}
    assert load_suite("demo", search=[typed]).search.axes == {"lr": (0.001, 0.01)}


def test_a_call_gives_the_grid_that_its_command_would():
    grid = {"weight_decay": range(2), "gate": ["one_plus_alpha", "alpha"], "mean": [[0.5] * 3, [0.4] * 3]}
    request = from_keywords(RunRequest, "run", suite="demo", grid=grid)
    typed = ["weight_decay=0.0,1", "gate=alpha,one_plus_alpha", "mean=[0.4,0.4,0.4],[0.5,0.5,0.5]"]
    assert repr(request.load_suite().grid) == repr(load_suite("demo", grid=typed).grid)
    assert request.command("run").count("--grid") == 3


def test_the_other_rates_follow_the_peak_unless_they_are_varied_too():
    demo = load_suite("demo")
    assert demo.budget_at({"lr": 2e-3}) == demo.budget
    small = demo.budget_at({"lr": 6e-6})
    assert (small.min_lr, small.warmup_lr) == (3e-8, 3e-9)
    assert demo.budget_at({"lr": 2e-2, "min_lr": 0.0}).min_lr == 0


def test_models_picks_an_arm_by_its_name(suite):
    text = 'extends = "demo"\nmodels = [{model = "gfnet_nano", name = "wide", arguments = {embed_dim = 96}}]'
    wide, plain = suite(text, models=["wide", "gfnet_nano"]).entries
    assert (wide.model, wide.arguments, plain.arguments) == ("gfnet_nano", {"embed_dim": 96}, {})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[grid]\nlr = 0.1", "lr should be a list"),
        ("[grid]\nlr = []", "lr should be a list"),
        ("[grid]\nlr = [0.1, -1]", "lr should be greater than 0"),
        ("[grid]\nweight_decy = [0]", "Did you mean 'weight_decay'"),
        ("[grid]\nseed = [0, 1]", "use --seeds"),
        ("[grid]\ndrop_rate = [0.1]", "could favour"),
        ("[grid]\ndepth = [nan]", "finite numbers"),
        ("[grid]\ndepth = [2026-01-01]", "finite numbers"),
        (f"[grid]\ndepth = {list(range(101))}", "The limit is 100"),
        (f"[grid]\ndepth = {list(range(99))}\nembed_dim = {list(range(99))}", "over the limit of 1000"),
        ("[search]\nvalidation = 0.2", "nothing to search"),
        ("[search]\nlr = [0.1]\nvalidation = 10", "validation should be less than or equal to 0.5"),
        ("[search]\nepochs = [1, 2]", "the same epochs"),
        ("[search]\nembed_dim = [8, 16]", "Search a budget key"),
        ('[search]\ncrop = ["pad"]', "only numbers"),
        ("[search]\nlr = [0.1]\n[grid]\nlr = [0.1]", "both the grid and the search"),
        ('match = {macs = "a", params = "b"}', "exactly one of macs and params"),
        ('against = ["dccnet_nan"]', "Did you mean 'dccnet_nano'"),
        ('models = [{name = "wide"}]', "'models.0.model' is missing"),
        ('models = [{model = "gfnet_nano", name = "a,b"}]', "no comma"),
        ('models = [{model = "gfnet_nano", arguments = {lr = 1}}]', "could favour"),
        (
            '[[contrasts]]\nquestion = "?"\nname = "x"\nweights = {gfnet_nano = 1, deit_nano = 1}',
            "add up to 0",
        ),
        ("[budget]\nepoch = 3", "Did you mean 'epochs'"),
    ],
)
def test_a_mistake_in_the_file_is_named(suite, text, words):
    with pytest.raises(InputError, match=r"mine\.toml") as raised:
        suite(f'extends = "demo"\n{text}')
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("parent", "words"),
    [
        ('"mine.toml"', "in a circle"),
        ('"cifar10"', "Did you mean 'cifar100'"),
        ('["demo"]', "one suite's name"),
    ],
)
def test_a_wrong_parent_is_named(suite, parent, words):
    with pytest.raises(InputError, match=words):
        suite(f"extends = {parent}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"settings": ["lr=0.1", "budget.lr=0.2"]}, "use --grid lr=V1,V2"),
        ({"settings": ["lr=0.1,0.2"]}, "use --grid lr=V1,V2"),
        ({"grid": ["lr=0.1", "lr=0.2"]}, "given twice"),
        ({"grid": ["lr=0.1"], "search": ["lr=0.2"]}, "more than one of"),
        ({"grid": ["lr="]}, "one or more values"),
        ({"search": ["validation=0.2"]}, "nothing to search"),
    ],
)
def test_a_mistake_in_a_flag_is_named(flags, words):
    with pytest.raises(InputError, match=words):
        load_suite("demo", **flags)


def test_the_tuned_suites_share_one_budget_and_search():
    ablation, field = load_suite("ablation-tuned"), load_suite("mixers-nano")
    assert (ablation.budget, ablation.search) == (field.budget, field.search)
    assert load_suite("cifar100-tuned").budget == load_suite("cifar100").budget
