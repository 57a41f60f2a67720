import pytest
from helpers import picture, read_all, write

from facenoise import UserError
from facenoise.data.formats.sources import open_crops, open_dataset

ROWS = [("50 Cent/1.jpg", 10), ("Smith, Jo/é 2.JPG", 2), ("b/3.png", 2), ("b/4.jpg", 7)]
FORMS = {
    "im2rec": ("", "{i}\t{label}.000000\t{path}\n"),
    "im2rec with two labels": ("", "{i}\t{label}\t0.5\t{path}\n"),
    "insightface": ("", "1\t{path}\t{label}\n"),
    "insightface with a box and landmarks": ("", "0\t{path}\t{label}" + "\t1.5" * 14 + "\n"),
    "spaces": ("", "{path} {label}\n"),
    "exponents": ("", "{path} {label:.18e}\n"),
    "label first": ("", "{label} {path}\n"),
    "windows": ("\ufeff", "{windows}\t{label}\r\n\r\n"),
    "csv": ("Path,Label\n", '"{path}",{label}\n,\n'),
    "semicolons under a title": ("My faces;\n;\nfile;class\n", "{path};{label},0\n"),
    "named columns": ("id,note,file,LABEL,age\n", '{i},,"{path}",{label},30\n'),
}


@pytest.fixture
def images(tmp_path):
    return [write(tmp_path / path, picture((60 * i, 0, 0))).read_bytes() for i, (path, _) in enumerate(ROWS)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_data(tmp_path, images, form):
    head, line = FORMS[form]
    lines = [line.format(i=i, path=p, windows=p.replace("/", "\\"), label=label) for i, (p, label) in enumerate(ROWS)]
    data = open_crops(write(tmp_path / "train.lst", head + "".join(lines)))
    assert read_all(data) == images
    assert data.labels.tolist() == [2, 0, 0, 1]
    assert data.classes.tolist() == ["2", "7", "10"]


def test_labels_may_be_names(tmp_path):
    data = open_dataset(write(tmp_path / "list.txt", "a.jpg Jo Smith\nb.jpg Al\nc.jpg Jo Smith\na.jpg Al"))
    assert data.classes[data.labels].tolist() == ["Jo Smith", "Al", "Jo Smith", "Al"]
    assert data.faults == ("Lines that repeat an earlier line's image: 1.",)


def test_images_are_found_one_folder_down(tmp_path):
    write(tmp_path / "crops/a/1.jpg", picture())
    write(tmp_path / "raw/a/1.jpg", picture(size=250))
    assert open_crops(write(tmp_path / "list.txt", "a/1.jpg 0")).images.root == tmp_path / "crops"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg 1\nb.jpg 2.5\n", "line 2: the label 2.5"),
        ("a.jpg 1\nb.jpg -1\n", "line 2: the label -1"),
        ("a.jpg 1\nb.jpg n/a\nc.jpg 2\n", "the labels are numbers, but b.jpg has 'n/a'"),
        ("a.jpg 1\nb.jpg\n", "line 2: expected an image"),
        ("a.jpg 1\nb.jp", "line 2: expected an image"),
        ("a.jpg\n", "there is no label"),
        ("a.jpg,1,2\n", "cannot tell which column"),
        ("1 a.jpg b.jpg\n", "pair lists go to"),
        ("", "lists no images"),
        ("x" * 100_000, "lines under 65,536"),
        ("é.jpg 1".encode("utf-16"), "not UTF-8"),
        ("gone.jpg 1\n", "1 of 1 listed images are missing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_list_gets_a_clear_error(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        open_crops(write(tmp_path / "list.txt", content))


def test_the_real_windows_list(shared):
    data = open_dataset(shared / "protocols/im2rec_sample.lst")
    assert len(data) == 200
    assert (data.images.name(0), data.classes[data.labels[0]]) == (
        "Bruce_Springsteen/Bruce_Springsteen_0002.png",
        "113",
    )


def test_class_folders_ignore_stray_files(tmp_path):
    for name in ("b/2.JPG", "b/deeper/1.png", "a/1.jpg", "a/._1.jpg", "a/notes.txt", "empty/x.db", "loose.jpg"):
        write(tmp_path / "images" / name, picture())
    data = open_crops(tmp_path)
    assert data.images.paths.tolist() == ["a/1.jpg", "b/2.JPG", "b/deeper/1.png"]
    assert data.classes[data.labels].tolist() == ["a", "b", "b"]
    assert data.faults == (
        "Folders with no image, left out: 1, such as empty.",
        "Images outside any class folder, left out: 1.",
        "Files that are not images, left out: 2.",
    )
