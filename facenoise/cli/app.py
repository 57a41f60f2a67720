"""The subcommands. Each calls the public function of the same name and prints the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import facenoise
from facenoise.cli import output
from facenoise.progress import log

app = typer.Typer(
    help=(
        "Find the wrong labels in a face data set, and train face embedders despite them.\n\n"
        "To check a data set, start with: facenoise audit DATA --out FOLDER\n\n"
        "To see a short training run, try: facenoise train demo"
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# `--help` lists the subcommands under these headings, in the order in which they are defined below.
_clean_command = partial(app.command, rich_help_panel="Find and fix wrong labels")
_model_command = partial(app.command, rich_help_panel="Train, test and use a model")
_data_command = partial(app.command, rich_help_panel="Prepare data")
_machine_command = partial(app.command, rich_help_panel="Check this machine")

_DATA = (
    "The data set: a folder with one folder for each person, a RecordIO folder or file, a list file, or WebDataset "
    "or Parquet shards. Write PATH::COLUMN to name the column that has the labels."
)
_PHOTOS = f"{_DATA} Raw photos are aligned automatically."
_MODEL = (
    "The model: a run folder, a checkpoint, arcface_torch weights, an ONNX embedder, an .npz file from `embed`, "
    "an InsightFace pack's name, or auraface."
)
_DEFAULT_MODEL = Path("buffalo_l")  # This repeats weights/pretrained.py, because importing that would load PyTorch.
Benchmarks = Annotated[list[Path] | None, Option("--eval", help="One or more benchmarks to test the model on.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        help="Change one or more settings of the recipe, as in --set schedule.epochs=10 seed=1. "
        "Use method=NAME to choose the training method.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Weights = Annotated[
    Path | None, Option(help="The weights file of the face detector, RetinaFace. By default it is downloaded once.")
]
Landmarks = Annotated[
    Path | None, Option(help="A file of five landmarks for each photo, such as VGGFace2's, to use without a detector.")
]
Detector = Annotated[
    str | None, Option(help="The name or folder of an InsightFace pack, whose face detector replaces RetinaFace.")
]
Model = Annotated[Path, Option(help=f"{_MODEL} The default is for non-commercial research only, unlike auraface.")]
Channels = Annotated[
    str | None, Option(help="The colour order that the model expects: rgb or bgr. By default both are tried.")
]
Scaling = Annotated[
    str | None,
    Option(help="The pixel range that the model expects: -1..1, 0..1, 0..255 or imagenet. By default each is tried."),
]
Embedding = Annotated[
    str | None, Option(help="The name of the model's output that is the embedding, if it has several candidates.")
]
Bom = Annotated[
    bool, Option("--bom", help="Start CSV files with a byte-order mark, which Excel needs to read accented letters.")
]
Records = Annotated[Path, Argument(help="A new folder for the RecordIO files.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"facenoise {facenoise.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@contextmanager
def _resumable() -> Iterator[None]:
    """Decorate a subcommand, so that Ctrl+C gives a message that says how to resume."""
    try:
        yield
    except KeyboardInterrupt:
        log.warning("Stopped. Run the same command to resume.")
        raise typer.Exit(130) from None


@_clean_command()
@_resumable()
def audit(
    data: Annotated[Path, Argument(help=f"{_PHOTOS} Photos in no class folder are sorted into people.")],
    out: Annotated[Path, Option(help="A new folder for the verdicts and the report.")],
    model: Model = _DEFAULT_MODEL,
    channels: Channels = None,
    scaling: Scaling = None,
    embedding: Embedding = None,
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
    decisions: Annotated[
        Path | None, Option(help="The folder of an earlier audit. Its review and table edits are carried over.")
    ] = None,
    bom: Bom = False,
    as_json: AsJson = False,
) -> None:
    """Find the wrong labels in a data set, and write a report.

    Every image gets a verdict, and the data set is not changed. If it is stopped, run the same command again to resume.
    """
    summary = facenoise.audit(
        data,
        model=model,
        out=out,
        weights=weights,
        landmarks=landmarks,
        detector=detector,
        decisions=decisions,
        channels=channels,
        scaling=scaling,
        embedding=embedding,
        bom=bom,
        distributed=True,
    )
    show = output.as_json if as_json else partial(output.audit, folder=out)
    show(summary)


@_clean_command()
def review(
    audit: Annotated[Path, Argument(help="The folder that `audit` wrote.")],
    data: Annotated[Path | None, Option(help="The audited data set, if it has moved since the audit.")] = None,
    port: Annotated[
        int, Option(help="The port to serve the page on. The default is any free port.", show_default=False)
    ] = 0,
) -> None:
    """Review an audit in the browser: keep, drop or move images, and create, rename or merge identities.

    Each decision is saved at once.
    """

    def announce(address: str) -> None:
        print(f"Open {address}\nPress Ctrl+C to stop the review.", flush=True)

    facenoise.review(audit, data=data, port=port, on_ready=announce)


@_clean_command()
def pack(
    source: Annotated[Path, Argument(help=f"{_DATA} A benchmark is also accepted.")],
    destination: Annotated[Path, Argument(help="A new folder or list file. For a benchmark, a new .bin file.")],
    audit: Annotated[
        Path | None, Option(help="The folder that `audit` wrote. Images are dropped, relabelled and merged as it says.")
    ] = None,
    drop_duplicates: Annotated[bool, Option("--drop-duplicates", help="Also drop near-duplicate images.")] = False,
    force: Annotated[bool, Option("--force", help="Apply --audit or --overlap even if it is unreliable.")] = False,
    layout: Annotated[
        str,
        Option(help="The output: records (RecordIO), crops (class folders of crops), folders (copies) or list (CSV)."),
    ] = "records",
    overlap: Annotated[
        Path | None, Option(help="The folder that `overlap` wrote. People who are also in the other set are left out.")
    ] = None,
    merge: Annotated[
        Path | None,
        Option(help="The other set of --overlap. The two sets are then joined, with one label for each person."),
    ] = None,
    hold_out: Annotated[
        int, Option(help="Leave out this many people, and write them as a benchmark that `train` tests on.")
    ] = 0,
    bom: Bom = False,
) -> None:
    """Write a cleaned, merged or converted copy of a data set.

    The copy can be RecordIO, folders or a list. A benchmark is written as a .bin file.
    """
    counts = facenoise.pack(
        source,
        destination,
        audit=audit,
        drop_duplicates=drop_duplicates,
        force=force,
        layout=layout,
        overlap=overlap,
        merge=merge,
        hold_out=hold_out,
        bom=bom,
    )
    output.written(destination, counts)
    if audit or overlap:
        from facenoise.data.formats.writing import note_path  # This loads OpenCV, which would slow down --help.

        print(f"{note_path(destination, layout, 'changes.csv')} lists every change.")
        if merge:
            print(f"{note_path(destination, layout, 'changes_merged.csv')} lists the changes to {merge}.")


@_clean_command()
@_resumable()
def overlap(
    a: Annotated[Path, Argument(help="The first data set or benchmark. Raw photos are aligned automatically.")],
    b: Annotated[Path, Argument(help="The second data set or benchmark.")],
    out: Annotated[Path, Option(help="A new folder for the tables and the report.")],
    model: Model = _DEFAULT_MODEL,
    channels: Channels = None,
    scaling: Scaling = None,
    embedding: Embedding = None,
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
    bom: Bom = False,
    as_json: AsJson = False,
) -> None:
    """Find the people and the pictures that two data sets share.

    If it is stopped, run the same command again to resume.
    """
    summary = facenoise.overlap(
        a,
        b,
        model=model,
        out=out,
        weights=weights,
        landmarks=landmarks,
        detector=detector,
        channels=channels,
        scaling=scaling,
        embedding=embedding,
        bom=bom,
        distributed=True,
    )
    show = output.as_json if as_json else partial(output.overlap, folder=out)
    show(summary)


@_model_command()
@_resumable()
def train(
    recipe: Annotated[str, Argument(help="A recipe file, or a shipped recipe's name, such as demo.")],
    data: Annotated[Path | None, Option(help=_DATA)] = None,
    benchmarks: Benchmarks = None,
    out: Annotated[Path | None, Option(help="The folder for the run. The default is runs/RECIPE.")] = None,
    settings: Settings = None,
    extend: Annotated[
        Path | None, Option(help="An earlier run to start from. People that it knows keep their class centres.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the data, print the recipe, and stop.")] = False,
) -> None:
    """Train a face embedder, then test it, export it and write a report.

    If it is stopped, run the same command again to resume.
    """
    result = facenoise.train(
        recipe, data=data, eval=benchmarks or (), out=out, settings=settings or (), extend=extend, dry_run=dry_run
    )
    show = output.plan if dry_run else output.run
    show(result)


@_model_command()
def verify(
    model: Annotated[Path, Argument(help=_MODEL)],
    benchmarks: Annotated[list[Path], Argument(help="The benchmarks: .bin files, pair lists or their folders.")],
    roc: Annotated[Path | None, Option(help="Draw the ROC curves in this .png, .svg or .pdf.")] = None,
    worst: Annotated[Path | None, Option(help="Show the pairs with the worst errors in this .html file.")] = None,
    groups: Annotated[
        Path | None, Option(help="A table with the columns person and group. Error rates are reported for each group.")
    ] = None,
    channels: Channels = None,
    scaling: Scaling = None,
    embedding: Embedding = None,
    as_json: AsJson = False,
) -> None:
    """Test a model on pairs of faces, and report ten-fold accuracy, AUC and TAR at FAR."""
    verified = facenoise.verify(
        model, *benchmarks, roc=roc, worst=worst, groups=groups, channels=channels, scaling=scaling, embedding=embedding
    )
    results = [result.as_dict() for result in verified]
    show = output.as_json if as_json else output.verification
    show(results)


@_model_command()
@_resumable()
def embed(
    data: Annotated[Path, Argument(help=_PHOTOS)],
    file: Annotated[Path, Option("--output", "-o", help="The .npz file to write.")],
    model: Model = _DEFAULT_MODEL,
    channels: Channels = None,
    scaling: Scaling = None,
    embedding: Embedding = None,
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
) -> None:
    """Write the embedding of every image to an .npz file.

    Other commands accept that file in place of a model. If it is stopped, run the same command again to resume.
    """
    counts = facenoise.embed(
        data,
        file,
        model=model,
        weights=weights,
        landmarks=landmarks,
        detector=detector,
        channels=channels,
        scaling=scaling,
        embedding=embedding,
        distributed=True,
    )
    output.written(file, counts)


@_model_command()
def export(
    model: Annotated[Path, Argument(help="The model: a run folder, a checkpoint, or arcface_torch weights.")],
    file: Annotated[Path, Option("--output", "-o", help="The .onnx file to write.")],
    precision: Annotated[str, Option(help="The precision of the weights: fp32, fp16 or int8.")] = "fp32",
    data: Annotated[
        Path | None, Option(help="A data set of aligned crops, used to check the export and to calibrate int8.")
    ] = None,
) -> None:
    """Export a model to ONNX, and check that it gives the same embeddings."""
    difference = facenoise.export(model, file, precision=precision, data=data)
    original = "PyTorch" if precision == "fp32" else "fp32"
    print(f"Wrote {file}. Its relative difference from {original} is {difference:.1e}.")


@_model_command()
@_resumable()
def compare(
    out: Annotated[Path, Option(help="A folder for the runs, tables and plots.")],
    recipes: Annotated[
        list[str] | None, Argument(help="Recipe files or names. The t-tests compare each recipe with the first.")
    ] = None,
    seeds: Annotated[
        int | None, Option(help="The number of seeds. The default is 3, or with --paper the paper's number.")
    ] = None,
    first_seed: Annotated[int, Option(help="The first seed. The other seeds count up from it.")] = 0,
    grid: Annotated[
        list[str] | None, Option(help="One or more settings to vary, as in data.noise_rate=0.2,0.4.")
    ] = None,
    data: Annotated[Path | None, Option(help=_DATA)] = None,
    benchmarks: Benchmarks = None,
    settings: Settings = None,
    paper: Annotated[
        str | None, Option(help="Run a paper's experiments: extended-t-cifar, extended-t-faces or evidentialmix.")
    ] = None,
    jobs: Annotated[int, Option(help="The number of runs to train at the same time.")] = 1,
) -> None:
    """Train several recipes with several seeds, and compare them in tables and plots.

    If it is stopped, run the same command again to resume.
    """
    rows = facenoise.compare(
        *recipes or (),
        out=out,
        seeds=seeds,
        first_seed=first_seed,
        grid=grid or (),
        data=data,
        eval=benchmarks or (),
        settings=settings or (),
        paper=paper,
        jobs=jobs,
    )
    if rows:
        print((out / "results.md").read_text(encoding="utf-8"), f"Plots: {out / 'results.html'}", sep="\n")


@_data_command()
def inspect(
    data: Annotated[Path, Argument(help=_DATA)],
    every_image: Annotated[bool, Option("--all", help="Decode every image, not a sample.")] = False,
    as_json: AsJson = False,
) -> None:
    """Count a data set's images and classes, and look for faults in its files."""
    show = output.as_json if as_json else output.inspection
    show(facenoise.inspect(data, every_image=every_image))


@_data_command()
@_resumable()
def align(
    source: Annotated[Path, Argument(help="A folder of photos.")],
    destination: Annotated[Path, Argument(help="A folder for the crops, which get the same layout as the photos.")],
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
    png: Annotated[bool, Option("--png", help="Write lossless PNG, not JPEG.")] = False,
    bom: Bom = False,
) -> None:
    """Turn a folder of photos into aligned 112×112 face crops.

    Run the same command again to resume, or to add new photos.
    """
    counts = facenoise.align(
        source, destination, weights=weights, landmarks=landmarks, detector=detector, png=png, bom=bom
    )
    output.written(destination, counts)
    print(f"To check the crops, open {destination / 'contact_sheet.html'}")


@_data_command()
@_resumable()
def import_vggface2(
    source: Annotated[Path, Argument(help="Raw photos, in one folder for each person.")],
    destination: Records,
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
) -> None:
    """Align the raw VGGFace2 photos and write them as RecordIO.

    If it is stopped, run the same command again to resume.
    """
    counts = facenoise.import_vggface2(source, destination, weights=weights, landmarks=landmarks, detector=detector)
    output.written(destination, counts)


@_data_command()
@_resumable()
def import_msceleb(
    source: Annotated[Path, Argument(help="An MS-Celeb-1M TSV file with 6 or 7 columns.")],
    destination: Records,
    weights: Weights = None,
    detector: Detector = None,
) -> None:
    """Align the photos in an MS-Celeb-1M TSV file and write them as RecordIO.

    If it is stopped, run the same command again to resume.
    """
    output.written(destination, facenoise.import_msceleb(source, destination, weights=weights, detector=detector))


@_data_command()
def import_pairs(
    source: Annotated[Path, Argument(help="A benchmark's folder or pair list, with raw photos.")],
    destination: Annotated[Path, Argument(help="A new .bin file.")],
    weights: Weights = None,
    detector: Detector = None,
) -> None:
    """Align a raw LFW, CFP, AgeDB, CALFW or CPLFW benchmark and write it as a .bin file."""
    output.written(destination, facenoise.import_pairs(source, destination, weights=weights, detector=detector))


@_machine_command()
def doctor(
    full: Annotated[
        bool, Option("--full", help="Also test every method, stopping and resuming, and the speed.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check that training will work on this machine.

    Start it in the same way as you will start `train`, for example under torchrun.
    """
    show = output.as_json if as_json else output.findings
    rows = facenoise.doctor(full=full, on_hang=show)
    show(rows)
    # torchrun kills all ranks when one fails, so only the rank that prints the result may exit with an error.
    if any(row["status"] == "failed" for row in rows) and not output.is_silent_rank():
        raise typer.Exit(1)


@_machine_command()
def benchmark(
    backbone: Annotated[
        list[str] | None, Option(help="A backbone to measure. The default is mobilefacenet, and on a GPU also mbf.")
    ] = None,
    batch_size: Annotated[
        list[int] | None, Option(help="A batch size to measure. The default is 128, and on a GPU also 512.")
    ] = None,
    classes: Annotated[int, Option(help="The number of classes in the head.")] = 100_000,
    steps_only: Annotated[bool, Option("--steps-only", help="Measure only the training step.")] = False,
    check: Annotated[bool, Option("--check", help="First train every method for a few steps.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure training speed and memory on synthetic data, against a plain PyTorch step."""
    rows = facenoise.benchmark(
        backbones=backbone or (), batch_sizes=batch_size or (), classes=classes, steps_only=steps_only, check=check
    )
    show = output.as_json if as_json else output.speeds
    show(rows)


@_machine_command()
def cache(
    clear: Annotated[
        bool, Option("--clear", help="Delete everything except downloads and what running jobs are using.")
    ] = False,
    kind: Annotated[
        str | None, Option(help="Clear only one kind: crops, embeddings, records, shards or trials.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the cache holds, or clear it."""
    show = output.as_json if as_json else output.cache
    show(facenoise.cache(clear=clear, kind=kind))
