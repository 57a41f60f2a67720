import csv
import json

import numpy as np
import pytest
from helpers import snapshot
from scipy.stats import t

import facenoise
from facenoise import UserError, load_recipe
from facenoise.data.corruption.uniform import Truth
from facenoise.recipe.papers import TABLES
from facenoise.training.diagnostics import true_transition
from facenoise.training.experiment import Experiment

SMALL = ["model.backbone=small32", "model.embedding_size=16", "schedule.epochs=3", "schedule.batch_size=32"]


def compare(cifar, out, *recipes, **options):
    return facenoise.compare(*recipes, data=cifar, out=out, settings=SMALL, **options)


def test_a_grid_gives_tables_and_plots_and_resumes(cifar, tmp_path, monkeypatch):
    recipes = "cifar10_ce", ("=<b>|T", load_recipe("cifar10_extended_t"))
    compare(cifar, tmp_path, *recipes, seeds=1, grid=["data.noise_rate=0.2"])
    earlier = snapshot(tmp_path / "runs")
    rows = compare(cifar, tmp_path, *recipes, seeds=2, grid=["data.noise_rate=0.2,0.4"])
    assert snapshot(tmp_path / "runs").items() > earlier.items()

    def curves(folder):
        runs = (json.loads(path.read_text()) for path in folder.glob("data.noise_rate=0.4/*/metrics.json"))
        return [[record["figures"]["accuracy/cifar10"] for record in run["history"]] for run in runs]

    ours, plain = (np.array(curves(folder)) for folder in sorted((tmp_path / "runs").iterdir()))
    row, variances = rows[-1], np.array([ours[:, -1].var(ddof=1), plain[:, -1].var(ddof=1)]) / 2
    assert (len(rows), row["setting"], row["seeds"]) == (4, "data.noise_rate=0.4", 2)
    expected = ours[:, -1].mean(), ours[:, -1].std(ddof=1), ours.max(1).mean()
    assert (row["last"], row["last_std"], row["best"]) == pytest.approx(expected)
    distance = abs(ours[:, -1].mean() - plain[:, -1].mean()) / variances.sum() ** 0.5
    assert row["p_value"] == pytest.approx(2 * t.sf(distance, variances.sum() ** 2 / (variances**2).sum()))

    saved = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))[-1]
    assert (saved["recipe"], float(saved["last"])) == ("'=<b>|T", row["last"])
    assert rf"| =\<b\>\|T | 2 | {row['last']:.2f} ± " in (tmp_path / "results.md").read_text(encoding="utf-8")
    page = (tmp_path / "results.html").read_text(encoding="utf-8")
    assert (page.count("data:image/png"), "<b>|T" in page) == (12, False)


def test_the_methods_of_a_grid_are_rows_of_one_table(cifar, tmp_path):
    settings = [*SMALL, "schedule.epochs=1", "method.warmup=0"]
    rows = facenoise.compare("cifar10_ce", data=cifar, out=tmp_path, settings=settings, seeds=1, grid=["method=ce,gce"])
    assert [(row["recipe"], row["setting"]) for row in rows] == [
        ("cifar10_ce method=ce", ""),
        ("cifar10_ce method=gce", ""),
    ]
    stored = json.loads((tmp_path / "runs/cifar10_ce/method=gce/seed-0/recipe.json").read_text())
    assert stored["recipe"]["method"]["class"] == "GCE"


def test_a_failing_run_does_not_stop_the_others(cifar, tmp_path, monkeypatch):
    run = Experiment.run

    def diverge(self):
        if type(self.recipe.method).__name__ == "GCE":
            raise UserError("It diverged.")
        return run(self)

    monkeypatch.setattr(Experiment, "run", diverge)
    with pytest.raises(UserError, match=r"1 of 2 runs failed.*It diverged"):
        compare(cifar, tmp_path, "cifar10_gce", "cifar10_ce", seeds=1)
    assert "cifar10_ce" in (tmp_path / "results.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": ["data.noise_rate"]}, "FIELD=A,B"),
        ({"grid": ["data.noise_rate=0.2,2"]}, "at least 0 and below 1"),
        ({"grid": ["method=ce,gcee"]}, "Did you mean 'gce'"),
        ({"grid": ["seed=1,2"]}, "--seeds"),
        ({"paper": "evidential"}, "Did you mean 'evidentialmix'"),
    ],
)
def test_a_mistake_is_found_before_any_run(cifar, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        compare(cifar, tmp_path / "out", "cifar10_ce", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_paper_s_grid_fits_its_recipes(table):
    first = [axis.split(",")[0] for axis in table.grid]
    assert len({load_recipe(name, [*table.settings, *first]).method for name in table.recipes}) == len(table.recipes)


def test_the_true_matrix_is_counted_with_outsiders_last():
    truth, given = Truth(np.zeros(6), np.array([0, 0, 0, 0, 1, -1])), np.array([0, 0, 0, 1, 1, 0])
    assert true_transition(truth, given, 2).tolist() == [[0.75, 0.25], [0, 1], [1, 0]]
