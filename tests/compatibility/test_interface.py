"""Nothing that the release's user docs show is removed, or changes its meaning. Additions pass."""

from contextlib import chdir

import pytest
from compatibility import interface, scenarios
from compatibility.interface import REQUIRED, breaks

import facenoise

RELEASED = scenarios.read_json(scenarios.INTERFACE)
# The changelog announces these changes. A plug-in that still sets the removed attribute keeps working.
REMOVED_MEMBER = "accepts_learned_scale"
NEW_DEFAULTS = {
    "/facenoise.methods.DenseExtendedT/parameters: meta had the default 'unmatched', and has 'unconfident'",
    "/facenoise.methods.DenseExtendedT/parameters: weighted had the default 'plain', and has 'posterior'",
    "/facenoise.recipe.Head/parameters: learn_scale had the default False, and has True",
    "/facenoise.methods.Triage/parameters: warmup had the default 0.15, and has None",
    "/facenoise.methods.Triage/parameters: relabel had the default 0.7, and has None",
    "/facenoise.methods.Triage/parameters: negatives had the default 1.0, and has 0.0",
}


def test_names_and_signatures_stay():
    found = breaks(RELEASED["python"], interface.describe_python())
    assert {line for line in found if REMOVED_MEMBER not in line} == NEW_DEFAULTS


def test_the_attributes_of_an_audit_stay():
    assert breaks(RELEASED["audit_result"], interface.describe_audit_result()) == []


def test_recipe_fields_and_their_defaults_stay():
    assert breaks(RELEASED["recipe_fields"], interface.describe_recipe_fields()) == [
        "/head.learn_scale was False, and is True"
    ]


def test_shipped_recipes_stay():
    methods = {name: type(facenoise.load_recipe(name).method).__name__ for name in RELEASED["recipes"]}
    assert methods == RELEASED["recipes"]


def test_backbones_stay():
    for name in RELEASED["backbones"]:
        assert facenoise.load_recipe("ms1mv0_arcface", [f"model.backbone={name}"]).model.backbone == name


@pytest.mark.parametrize("paper", RELEASED["papers"])
def test_the_papers_of_compare_stay(paper, tmp_path):
    """The mistake in --seeds is found only after the paper is, and spares the test its grid."""
    with pytest.raises(facenoise.UserError, match="--seeds"):
        facenoise.compare(paper=paper, seeds=0, out=tmp_path)


@pytest.mark.parametrize("name", RELEASED["subcommands"])
def test_subcommands_and_their_options_stay(name):
    assert breaks(RELEASED["subcommands"][name], interface.describe_subcommand(name)) == []


@pytest.mark.parametrize(
    "command",
    [pytest.param(name, marks=[pytest.mark.slow] if name == "benchmark" else []) for name in RELEASED["json"]],
)
def test_json_fields_stay(command, tmp_path):
    scenarios.unpack(tmp_path)
    with chdir(tmp_path):
        assert breaks(RELEASED["json"][command], interface.describe_json(command)) == []


def test_verify_returns_the_json_fields_as_attributes(tmp_path):
    scenarios.unpack(tmp_path)
    [result] = facenoise.verify(tmp_path / "finished/triage", tmp_path / "pairs.bin")
    for field in RELEASED["json"]["verify"]["pairs"]:
        assert hasattr(result, field.partition(".")[0])


def released_function(data, model, *, out=None): ...


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda data, model, *, out=None: None, None),
        (lambda data, model=None, out=None, *, new=0: None, None),
        (lambda data, model: None, "out is gone"),
        (lambda model, data, *, out=None: None, "data has moved"),
        (lambda data, *, model, out=None: None, "model was positional_or_keyword"),
        (lambda data, model, *, out="runs": None, "out had the default None"),
        (lambda data, model, *, out: None, f"and has {REQUIRED}"),
        (lambda data, model, *, new, out=None: None, "new is new and has no default"),
    ],
)
def test_the_comparison_tells_a_broken_signature_from_a_wider_one(function, problem):
    found = breaks(interface.describe_function(released_function), interface.describe_function(function))
    if problem:
        assert problem in found[0]
    else:
        assert found == []


def test_the_comparison_tells_a_loss_from_an_addition():
    released = {"options": {"--jobs": {"default": "1"}}, "fields": ["auc"], "required": []}
    assert breaks(released, released | {"fields": ["eer", "auc"], "new": {}}) == []
    assert breaks(released, released | {"options": {}}) == ["/options/--jobs is gone"]
    assert breaks(released, released | {"fields": []}) == ["/fields: auc is gone"]
    assert breaks(released, released | {"required": ["--jobs"]}) == ["/required: --jobs is newly demanded"]
    assert len(breaks(released, released | {"options": {"--jobs": {"default": "2"}}})) == 1
