import json
import shutil

import pytest
from helpers import picture, read_all, write

import facenoise
from facenoise import UserError
from facenoise.data.formats.opening import open_crops, open_dataset
from facenoise.data.formats.text import read_columns, read_table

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
    "pandas": (",split,label,path\n", '{i},train,{label},"{path}"\n'),
    "pandas with tabs": ("\tsplit\tlabel\tpath\n", "{i}\ttrain\t{label}\t{path}\n"),
    "pandas read and saved again": ("Unnamed: 0,who,file\n", '{i},{label},"{path}"\n'),
    "row numbers last": ("path,label,\n", '"{path}",{label},{i}\n'),
    "R": ('"split"\t"Person ID"\t"path"\n', '"{i}"\t"train"\t{label}\t"{path}"\n'),
    "a table that starts in column B": (";path;label\n", ";{path};{label}\n"),
    "column B with no header": ("", ";{path};{label}\n"),
    "an empty first cell": ("note;label;path;class\n", ";{label};{path};0\n"),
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
        ("a.jpg 1\nb.jpg unsure\nc.jpg 2\n", "the labels are numbers, but b.jpg has 'unsure'"),
        *(
            (f"a.jpg,Jo\nb.jpg,{cell}\n", "line 2: .* missing value")
            for cell in ("#N/A", "#REF!", "####", "NaN", "n/a")
        ),
        ("a.jpg,1\nb.jpg,1.23E+15\n", "line 2: .* lost its last digits"),
        ("a.jpg,Jo\nb.jpg,Smith, Al\n", "line 2: there are 3 fields, not 2"),
        ("path,label\na.jpg,Smith, Al\n", "line 2: there are 3 fields, not 2"),
        ("Jo,a.jpg\nSmith, Al,b.jpg\n", "line 2: expected an image in column 2"),
        ("Smith, Al,b.jpg\n", "line 1: cannot tell which column"),
        ("label,path,age\nJo,a.jpg,3\n,b.jpg,4\n", "line 3: expected an image in column 2 and a label"),
        ("name,gender,path\nJo,f,a.jpg\n", "Those that could: 'name', 'gender'"),
        ("path,class,person\na.jpg,1,2\n", "Those that could: 'class', 'person'"),
        (",path,split\n0,a.jpg,train\n", "cannot tell which column has the person"),
        ("0,train,Jo,a.jpg\n", "cannot tell which column is the label"),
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


@pytest.mark.parametrize("twin", ["zoë b", "Zoe\u0308 B", "Zoë\u00a0B", "Zoë  B"])
def test_one_name_in_two_spellings_is_pointed_out(tmp_path, twin):
    (fault,) = open_dataset(write(tmp_path / "list.csv", f"a.jpg,Zoë B\nb.jpg,{twin}\nc.jpg,Nan\n")).faults
    assert "Names that differ only in" in fault


def test_folders_of_splits_are_not_taken_for_people(tmp_path):
    for path in ("train/a/1.jpg", "train/b/1.jpg", "Test/c/1.jpg"):
        write(tmp_path / path, picture())
    with pytest.raises(UserError, match=f"Give {tmp_path / 'Test'} or {tmp_path / 'train'}"):
        open_crops(tmp_path)
    assert "groups of people" in facenoise.inspect(tmp_path)["faults"][0]
    assert open_crops(tmp_path / "train").classes.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("p{person}/{i}.jpg,{gender}\n", "lie in 20 folders"), ("{i}.jpg,{i}\n", "Every image has a label of its own")],
)
def test_labels_that_can_hardly_be_people_are_pointed_out(tmp_path, line, message):
    lines = [line.format(i=i, person=i % 20, gender="fm"[i % 2]) for i in range(100)]
    (fault,) = open_dataset(write(tmp_path / "list.csv", "".join(lines))).faults
    assert message in fault


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_called_one(faces, tmp_path, kind):
    with pytest.raises(UserError, match="is an archive"):
        facenoise.inspect(shutil.make_archive(tmp_path / "faces", kind, faces))


@pytest.mark.parametrize("classes", [None, 7, "ab", {"0": "a"}, [["a"]] * 7, [None] * 7])
def test_a_label_map_of_another_shape_is_refused(faces, tmp_path, classes):
    facenoise.pack(faces, tmp_path / "records")
    write(tmp_path / "records/label_map.json", json.dumps({"format": 1, "classes": classes}))
    with pytest.raises(UserError, match="must have `classes`"):
        open_dataset(tmp_path / "records")


def test_a_lists_column_can_be_named(tmp_path):
    listed = write(tmp_path / "list.csv", "path,label,Full Name\na.jpg,f,Jo\nb.jpg,f,Al\n")
    assert open_dataset(tmp_path / "list.csv::full name").classes.tolist() == ["Al", "Jo"]
    write(listed, "a.jpg,Jo\n")
    with pytest.raises(UserError, match="has no header"):
        open_dataset(tmp_path / "list.csv::name")


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ("path,id", "{i}.jpg,{i}", "another value for every image"),
        ("path,text", "{i}.jpg,a photo of a man", "holds captions"),
        ("path,label,subject", "{i}.jpg,real,{person}", "either 'label' or 'subject'"),
    ],
)
def test_a_column_whose_values_are_not_people_is_refused_unless_it_is_named(tmp_path, header, line, message):
    write(tmp_path / "list.csv", "\n".join([header, *(line.format(i=i, person=i % 20) for i in range(100))]))
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / "list.csv")
    assert len(open_dataset(tmp_path / f"list.csv::{header.split(',')[1]}")) == 100


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "Save it as CSV"), ("a.npz", "is not a data set")])
def test_a_binary_file_is_not_told_to_be_utf_8(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        open_dataset(write(tmp_path / name, b"PK\x03\x04\xff"))


def test_a_quoted_cell_may_end_in_a_line_break(tmp_path):
    table = write(tmp_path / "groups.csv", 'person,note\nann,"first\nsecond\n"\nbob,\n')
    assert list(read_columns(table, "person", "note")) == [(2, ["ann", "first\nsecond\n"]), (5, ["bob", ""])]
    with pytest.raises(UserError, match="line 2: a quote is never closed"):
        list(read_columns(write(table, 'person,note\nann,"first\nbob,\n'), "person"))


def test_a_folder_whose_name_starts_with_a_number_may_fill_the_top_of_a_list(tmp_path):
    lines = [*(f"50 Cent/{i}.jpg 0" for i in range(300)), "Adam Smith/1.jpg 1"]
    _, rows = read_table(write(tmp_path / "list.txt", "\n".join(lines)))
    assert [fields for _, fields in rows] == [line.rsplit(" ", 1) for line in lines]
