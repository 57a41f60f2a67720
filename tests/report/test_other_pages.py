"""The pages other than an audit's, in a real browser at a phone's width."""

import shlex

import pytest
from coded_faces import write_people
from helpers import TINY, picture, write

import facenoise
from facenoise import UserError, load_recipe
from facenoise.training.experiment import Experiment

pytestmark = pytest.mark.slow
WIDTH = 390


def text_of(page, path):
    """Return the page's text, after checking that the page fits the screen and that its pictures load."""
    page.set_viewport_size({"width": WIDTH, "height": 844})
    page.goto(path.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    return " ".join(page.inner_text("body").split())


def test_a_run_opens_with_whether_it_worked_and_what_to_do(page, faces, pair_list, tmp_path):
    settings = [*TINY, "runtime.eval_every=100"]
    metrics = facenoise.train("ms1mv0_triage", data=faces, eval=[pair_list], out=tmp_path, settings=settings)
    text = text_of(page, tmp_path / "report.html")
    top = text[: text.index("Accuracy")]
    assert metrics["outcome"]["summary"] in top
    assert metrics["outcome"]["scores"][0] in top
    assert f"{100 * metrics['estimated_noise']['noise_rate']:.1f}% of the labels seem wrong" in top
    links = [link.get_attribute("href") for link in page.locator("a").all()]
    assert links == ["model.onnx", "audit/report.html"]
    assert all((tmp_path / link).is_file() for link in links)
    assert f"facenoise review {tmp_path / 'audit'}" in text
    assert str(pair_list) in page.locator(".command").last.inner_text()
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every((box) => box.scrollWidth <= box.clientWidth)")
    assert "P(clean)" in text
    assert "cosine" not in text
    assert page.locator("img[alt='Accuracy by epoch']").count() == 0  # The curve would have only one point.


def test_a_comparison_names_its_winner_its_noise_its_oracle_and_its_failures(page, cifar, tmp_path, monkeypatch):
    run = Experiment.run

    def diverge(self):
        if type(self.recipe.method).__name__ == "APL":
            raise UserError("It diverged.")
        return run(self)

    monkeypatch.setattr(Experiment, "run", diverge)
    oracle = ("told", load_recipe("cifar10_ce", ["data.clean_only=true"]))
    settings = ["model.backbone=small32", "schedule.epochs=1", "schedule.batch_size=32", "data.open_fraction=0.5"]
    with pytest.raises(UserError, match="2 of 8 runs failed"):
        recipes = "cifar10_ce", "cifar10_gce", oracle, "cifar10_apl"
        facenoise.compare(
            *recipes, data=cifar, out=tmp_path, seeds=1, grid=["data.noise_rate=0.2,0.4"], settings=settings
        )
    text = text_of(page, tmp_path / "results.html")
    assert text.count("It diverged.") == text.count(" leads, with ") == text.count("With only 1 seed") == 2
    assert "told leads" not in text
    assert "told is an oracle" in text
    assert text.endswith(f"tensorboard --logdir {tmp_path}")
    assert "40% of the labels were made wrong, at random. 50% of the wrong labels are open-set" in text


def test_a_contact_sheet_shows_the_rejects_and_says_how_many_it_leaves_out(page, no_weights, tmp_path):
    photos = write_people(tmp_path / "photos", {"ann": 0}, size=224)
    for number in range(31):
        write(photos / f"dark/{number}.jpg", picture((0, 0, 0), 300))
    write(photos / "ann/notes.jpg", "no picture")
    facenoise.align(photos, tmp_path / "crops")
    text = text_of(page, tmp_path / "crops/contact_sheet.html")
    assert text.endswith(f"facenoise audit {photos} --out {photos}-audit")
    assert "Rejected: 30 of 32" in text
    assert "ann/notes.jpg is not an image" in text
    assert page.locator("img[alt='The photo']").count() == 29


def test_an_overlap_ends_with_commands_that_work(page, reader, tmp_path):
    first = write_people(tmp_path / "first set", {f"a{i}": i for i in range(12)})
    second = write_people(tmp_path / "second", {f"b{i}": i for i in range(10, 22)})
    facenoise.overlap(first, second, model=reader, out=tmp_path / "shared")
    assert "People in both sets: 2" in text_of(page, tmp_path / "shared/report.html")
    classes = []
    for command in page.locator(".command").all_inner_texts():
        _, _, source, destination, *options = shlex.split(command)
        named = {option.removeprefix("--"): value for option, value in zip(options[::2], options[1::2], strict=True)}
        classes.append(facenoise.pack(source, destination, **named)["classes"])
    assert classes == [22, 10]
