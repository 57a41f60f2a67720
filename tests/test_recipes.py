import re
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest
from helpers import write

from facenoise import UserError, load_recipe, methods
from facenoise.recipe import Head
from facenoise.recipe.shipped import shipped_recipes

DOCS = Path(__file__).parents[1] / "docs"
# A recipe is named DATA_METHOD. These tables say what each half of the name promises.
SOURCES = {
    "cpu": "files",
    "cifar10": "cifar10",
    "cifar100": "cifar100",
    "demo": "synthetic",
    "frozen_cifar10": "cifar10",
    "ms1mv0": "files",
    "noisy_celebs": "files",
    "noisy_lfw": "noisy-lfw",
    "vggface2": "files",
}
METHODS = {name.lower(): getattr(methods, name) for name in methods.__all__}
METHODS |= dict.fromkeys(("oracle", "correctedoracle"), methods.ArcFace)
CLUSTERS = {"extended_t": 1, "extended_t2": 2, "extended_t3": 3}


# From arcface_torch's configs: the network, the margin, the sample rate and the weight decay.
THEIRS = {
    "ms1mv3_r50": ("iresnet50", "arcface", 0.5, 1, 5e-4),
    "glint360k_r50": ("iresnet50", "cosface", 0.4, 1, 1e-4),
    "webface4m_r50": ("iresnet50", "cosface", 0.4, 1, 5e-4),
    "webface12m_r50": ("iresnet50", "cosface", 0.4, 1, 5e-4),
    "webface42m_r100": ("iresnet100", "cosface", 0.4, 0.2, 5e-4),
    "webface42m_vit_b": ("vit_b", "cosface", 0.4, 0.3, 0.1),
}


@pytest.mark.parametrize("name", THEIRS)
def test_arcface_torchs_recipes_have_its_settings_and_a_triage_variant(name):
    recipe = load_recipe(name)
    head = recipe.head
    assert (recipe.model.backbone, head.kind, head.margin, head.sample_rate, recipe.schedule.weight_decay) == THEIRS[
        name
    ]
    assert (head.scale, recipe.schedule.lr_at(0.55 * recipe.schedule.epochs) / recipe.schedule.lr) == pytest.approx(
        (64, 0.5 if recipe.schedule.ramp else 0.45)
    )
    assert not head.learn_scale
    variant = replace(recipe, method=methods.Triage(), head=replace(head, learn_scale=True))
    assert load_recipe(f"{name}_triage") == variant


@pytest.mark.parametrize(
    "name", [name for name in shipped_recipes() if not name.startswith((*THEIRS, "cpu_finetune", "finetune"))]
)
def test_every_recipe_loads_without_data_and_is_what_its_name_says(name):
    recipe = load_recipe(name)
    full_name = "demo_extended_t3" if name == "demo" else name
    data, method = re.fullmatch(f"({'|'.join(SOURCES)})_(.+)", full_name).groups()
    for_faces = "cifar" not in data

    assert recipe.data.source == SOURCES[data]
    assert recipe.data.path is None
    assert recipe.data.clean_only == (method == "oracle")
    assert recipe.data.correct_labels == (method == "corrected_oracle")
    assert recipe.head.learn_scale == for_faces
    assert recipe.model.is_for_faces == for_faces
    assert recipe.head.kind == ("arcface" if for_faces or method == "sub_center" else "linear")
    if data in ("cpu", "ms1mv0", "vggface2"):  # These sets have natural noise.
        assert recipe.data.noise_rate == 0
    else:
        assert recipe.data.noise_rate > 0
    if method in CLUSTERS:
        assert type(recipe.method) is (methods.ExtendedT if for_faces else methods.DenseExtendedT)
        assert recipe.method.clusters == CLUSTERS[method]
    else:
        assert type(recipe.method) is METHODS[method.replace("_", "")]


def test_the_defaults_are_the_recommended_settings():
    recommended = load_recipe("ms1mv0_triage")
    assert (recommended.method, recommended.head) == (methods.Triage(), Head())
    assert recommended.head.learn_scale
    assert recommended.method.warmup is None


@pytest.mark.parametrize(
    ("base", "name", "expected"),
    [
        ("ms1mv3_r50", "gce", methods.GCE(q=0.2, warmup=0.25)),
        ("cifar100_ce", "gce", methods.GCE()),
        ("demo", "extended_t2", methods.ExtendedT(clusters=2)),
        ("cifar10_ce", "extended_t2", methods.DenseExtendedT(clusters=2)),
        ("demo", "Co-Teaching", methods.CoTeaching(forget_rate=0.4, ramp=0.3)),
        ("cifar10_sub_center", "Triage", methods.Triage()),
    ],
)
def test_set_chooses_a_method_with_the_options_that_suit_the_data_and_changes_nothing_else(base, name, expected):
    assert load_recipe(base, [f"method={name}"]) == replace(load_recipe(base), method=expected)


def test_a_method_and_its_options_are_set_in_any_order():
    for settings in permutations(["method=gce", "method.warmup=0.5", "data.source=cifar10"]):
        assert load_recipe("demo", settings).method == methods.GCE(warmup=0.5)


def test_a_subclass_of_a_shipped_method_trains_with_the_scale_that_it_is_given(train):
    class Mine(methods.Triage):
        pass

    recipe = replace(load_recipe("ms1mv3_r50"), method=Mine())
    assert train("head.learn_scale=true", recipe=recipe, dry_run=True)["recipe"]["head"]["learn_scale"]


def test_settings_are_typed():
    recipe = load_recipe(
        "demo", ["schedule.lr=1e-2", "schedule.milestones=[0.5, 0.9]", "data.augment.flip=False", "model.init=none"]
    )
    assert recipe.schedule.lr == 0.01
    assert recipe.schedule.milestones == (0.5, 0.9)
    assert recipe.data.augment.flip is False
    assert recipe.model.init is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("schedule.epoch=3", "Did you mean 'schedule.epochs'"),
        ("epochs=3", "Did you mean 'schedule.epochs'"),
        ("schedule=3", "has no field 'schedule'"),
        ("schedule.epochs=2.5", "must be a whole number, not '2.5'"),
        ("schedule.epochs=0", "at least 1"),
        ("schedule.lr=nan", "must be a number"),
        ("schedule.milestones=5,10", "shares of the run"),
        ("head.kind=sphere", "one of arcface, cosface"),
        ("model.backbone=iresnet5", "Did you mean 'iresnet50'"),
        ("data.clean_only=maybe", "true or false"),
        ("seed", "FIELD=VALUE"),
        ("method=traige", "Did you mean 'triage'"),
        ("method.gamma=1", "The options of ExtendedT are: method.clusters"),
        ("origin.based_on=demo", "has no field"),
    ],
)
def test_a_bad_setting_gets_a_clear_error(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe("demo", [setting])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("recipe = Recipe(method=ExtendedT(), schedule=Schedule(epoch=3))", "line 3: .* Did you mean 'epochs'"),
        ("recipe = Recipe(method=ExtendedT(cluster=3))", "Did you mean 'clusters'"),
        ("recipe = Recipe(method=ExtendedT)", "method must be an instance"),
        ("recipe = Recipe(method=ExtendedT(), seed='1')", "seed must be a whole number"),
        ("recipe = Recipe(", "SyntaxError"),
        ("config = 1", "must define `recipe"),
    ],
)
def test_a_bad_recipe_file_gets_a_clear_error(tmp_path, line, message):
    header = "from facenoise.methods import ExtendedT\nfrom facenoise.recipe import *\n"
    with pytest.raises(UserError, match=message):
        load_recipe(write(tmp_path / "mine.py", header + line))


def test_the_docs_list_every_field():
    page = (DOCS / "recipes.md").read_text()
    fields = load_recipe("demo").as_flat_dict().keys() - {"method.class"}
    assert [name for name in fields if f"`{name}`" not in page] == []


def test_the_documented_plug_in_trains(train, tmp_path):
    source = re.search(r"```python\n(.*?)```", (DOCS / "architecture.md").read_text(), re.DOTALL)[1]
    metrics = train("method.gamma=1", recipe=write(tmp_path / "focal.py", source))
    assert metrics["recipe"]["method"] == {"class": "Focal", "gamma": 1.0, "warmup": 0.0}
    assert metrics["history"][-1]["figures"]["loss"] < metrics["history"][0]["figures"]["loss"]
