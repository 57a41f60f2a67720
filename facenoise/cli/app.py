"""The subcommands: each calls the public function of its name and prints the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import facenoise
from facenoise.cli import output
from facenoise.progress import log

app = typer.Typer(
    help="Train face embedders on noisy labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_DATA = (
    "A RecordIO folder or file, a folder of class folders, a list file, or WebDataset or Parquet shards. "
    "PATH::COLUMN names the column of the labels."
)
_PHOTOS = f"{_DATA} Raw photos are aligned."
_MODEL = (
    "A run folder, a checkpoint, arcface_torch's weights, an ONNX embedder, an .npz, or an InsightFace pack's name."
)
_DEFAULT_MODEL = Path("buffalo_l")  # As in weights/pretrained.py, which would bring in torch.
Benchmarks = Annotated[list[Path] | None, Option("--eval", help="One or more benchmarks.")]
Settings = Annotated[list[str] | None, Option("--set", help="One or more of a.b=value.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]
Weights = Annotated[Path | None, Option(help="RetinaFace's weights. Default: download them once.")]
Landmarks = Annotated[Path | None, Option(help="A landmark file in VGGFace2's format, in place of a detector.")]
Detector = Annotated[str | None, Option(help="An InsightFace pack's name or folder, in place of RetinaFace.")]
Judge = Annotated[Path, Option(help=f"{_MODEL} The default is downloaded once, for non-commercial research.")]
Channels = Annotated[str | None, Option(help="The model's order of colours: rgb or bgr. Default: try both.")]
Scaling = Annotated[str | None, Option(help="Its pixels: -1..1, 0..1, 0..255 or imagenet. Default: try each.")]
Embedding = Annotated[str | None, Option(help="Its output to use, if several could be the embedding.")]
Bom = Annotated[bool, Option("--bom", help="Start CSV files with the mark that Excel needs to read accents.")]
Records = Annotated[Path, Argument(help="A new folder for the records.")]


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
    try:
        yield
    except KeyboardInterrupt:
        log.warning("Stopped. Run the same command to resume.")
        raise typer.Exit(130) from None


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A recipe file, or a shipped recipe's name, such as demo.")],
    data: Annotated[Path | None, Option(help=_DATA)] = None,
    benchmarks: Benchmarks = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: runs/RECIPE.")] = None,
    settings: Settings = None,
    extend: Annotated[Path | None, Option(help="A run to start from, with its centres of known people.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the data, print the recipe, and stop.")] = False,
) -> None:
    """Train, verify, export and report. Run it again to resume."""
    with _resumable():
        result = facenoise.train(
            recipe, data=data, eval=benchmarks or (), out=out, settings=settings or (), extend=extend, dry_run=dry_run
        )
    show = output.plan if dry_run else output.run
    show(result)


@app.command()
def verify(
    model: Annotated[Path, Argument(help=_MODEL)],
    benchmarks: Annotated[list[Path], Argument(help=".bin files, pair lists or benchmark folders.")],
    roc: Annotated[Path | None, Option(help="Draw the ROC curves in this .png, .svg or .pdf.")] = None,
    worst: Annotated[Path | None, Option(help="Picture the worst pairs in this .html file.")] = None,
    groups: Annotated[Path | None, Option(help="A table of person and group, for each group's errors.")] = None,
    channels: Channels = None,
    scaling: Scaling = None,
    embedding: Embedding = None,
    as_json: AsJson = False,
) -> None:
    """Pair verification: ten-fold accuracy, AUC and TAR at FAR."""
    verified = facenoise.verify(
        model, *benchmarks, roc=roc, worst=worst, groups=groups, channels=channels, scaling=scaling, embedding=embedding
    )
    results = [result.as_dict() for result in verified]
    show = output.as_json if as_json else output.verification
    show(results)


@app.command()
def audit(
    data: Annotated[Path, Argument(help=_PHOTOS)],
    out: Annotated[Path, Option(help="A new folder for the verdicts and the report.")],
    model: Judge = _DEFAULT_MODEL,
    channels: Channels = None,
    scaling: Scaling = None,
    embedding: Embedding = None,
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
    decisions: Annotated[Path | None, Option(help="An earlier audit, whose review is to be carried over.")] = None,
    bom: Bom = False,
    as_json: AsJson = False,
) -> None:
    """A verdict on every label, and a report. If it is stopped, run it again to resume."""
    with _resumable():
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
    if as_json:
        output.as_json(summary)
    else:
        output.audit(summary, out)


@app.command()
def review(
    audit: Annotated[Path, Argument(help="An audit's folder.")],
    data: Annotated[Path | None, Option(help="Its data set, if that has moved.")] = None,
    port: Annotated[int, Option(help="Default: any that is free.", show_default=False)] = 0,
) -> None:
    """Look at an audit in the browser, and keep, drop, move and merge. Each decision is saved at once."""

    def announce(address: str) -> None:
        print(f"Open {address}\nCtrl+C stops the review.", flush=True)

    facenoise.review(audit, data=data, port=port, on_ready=announce)


@app.command()
def embed(
    data: Annotated[Path, Argument(help=_PHOTOS)],
    file: Annotated[Path, Option("--output", "-o", help="The .npz file to write.")],
    model: Judge = _DEFAULT_MODEL,
    channels: Channels = None,
    scaling: Scaling = None,
    embedding: Embedding = None,
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
) -> None:
    """Write every image's embedding, in a file that serves as a model. Run it again to resume."""
    with _resumable():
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


@app.command()
def overlap(
    a: Annotated[Path, Argument(help="A data set or a benchmark. Raw photos are aligned.")],
    b: Annotated[Path, Argument(help="Another.")],
    out: Annotated[Path, Option(help="A new folder for the tables and the report.")],
    model: Judge = _DEFAULT_MODEL,
    channels: Channels = None,
    scaling: Scaling = None,
    embedding: Embedding = None,
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
    bom: Bom = False,
    as_json: AsJson = False,
) -> None:
    """The people and the pictures that two sets share. If it is stopped, run it again to resume."""
    with _resumable():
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
    if as_json:
        output.as_json(summary)
    else:
        output.overlap(summary, out)


@app.command()
def compare(
    out: Annotated[Path, Option(help="A folder for the runs, tables and plots.")],
    recipes: Annotated[list[str] | None, Argument(help="Recipe files or names. t-tests are against the first.")] = None,
    seeds: Annotated[int | None, Option(help="How many seeds. Default: 3, or the paper's number.")] = None,
    first_seed: Annotated[int, Option(help="The seeds count up from this one.")] = 0,
    grid: Annotated[list[str] | None, Option(help="One or more of a.b=x,y,z.")] = None,
    data: Annotated[Path | None, Option(help=_DATA)] = None,
    benchmarks: Benchmarks = None,
    settings: Settings = None,
    paper: Annotated[str | None, Option(help="extended-t-cifar, extended-t-faces or evidentialmix.")] = None,
    jobs: Annotated[int, Option(help="How many runs go at once.")] = 1,
) -> None:
    """A grid of runs, with tables, t-tests and plots. Run it again to resume."""
    with _resumable():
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


@app.command()
def benchmark(
    backbone: Annotated[list[str] | None, Option(help="Default: mobilefacenet; with a GPU, mbf too.")] = None,
    batch_size: Annotated[list[int] | None, Option(help="Default: 128; with a GPU, 512 too.")] = None,
    classes: Annotated[int, Option(help="The size of the head.")] = 100_000,
    steps_only: Annotated[bool, Option("--steps-only", help="Measure only the training step.")] = False,
    check: Annotated[bool, Option("--check", help="First train every method for a few steps.")] = False,
    as_json: AsJson = False,
) -> None:
    """Speed and memory beside a plain PyTorch trainer, on synthetic data."""
    rows = facenoise.benchmark(
        backbones=backbone or (), batch_sizes=batch_size or (), classes=classes, steps_only=steps_only, check=check
    )
    show = output.as_json if as_json else output.speeds
    show(rows)


@app.command()
def doctor(
    full: Annotated[bool, Option("--full", help="Also try every method, a stop and resume, and the speed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Will a run work here? Start it as you will start train, under torchrun too."""
    show = output.as_json if as_json else output.findings
    rows = facenoise.doctor(full=full, on_hang=show)
    show(rows)
    # torchrun kills the rest when one rank fails, so only the one that prints may.
    if any(row["status"] == "failed" for row in rows) and not output.is_silent_rank():
        raise typer.Exit(1)


@app.command()
def export(
    model: Annotated[Path, Argument(help="A run folder, a checkpoint, or arcface_torch's weights.")],
    file: Annotated[Path, Option("--output", "-o", help="The .onnx file to write.")],
    precision: Annotated[str, Option(help="fp32, fp16 or int8.")] = "fp32",
    data: Annotated[Path | None, Option(help="Crops to calibrate int8 on, and to check on.")] = None,
) -> None:
    """Write an ONNX embedder, checked against PyTorch."""
    difference = facenoise.export(model, file, precision=precision, data=data)
    original = "PyTorch" if precision == "fp32" else "fp32"
    print(f"Wrote {file}. Its relative difference from {original} is {difference:.1e}.")


@app.command()
def pack(
    source: Annotated[Path, Argument(help=f"{_DATA} Or a benchmark.")],
    destination: Annotated[Path, Argument(help="A new folder or list; for a benchmark, a new .bin file.")],
    audit: Annotated[Path | None, Option(help="An audit's folder: drop, relabel and merge as it says.")] = None,
    drop_duplicates: Annotated[bool, Option("--drop-duplicates", help="Also drop near-duplicates.")] = False,
    force: Annotated[bool, Option("--force", help="Apply an audit or overlap even if it is unreliable.")] = False,
    layout: Annotated[str, Option(help="records; folders, with copies of the images; or list.")] = "records",
    overlap: Annotated[Path | None, Option(help="An overlap's folder: leave out the other set's people.")] = None,
    merge: Annotated[Path | None, Option(help="That other set: add it instead, with one label a person.")] = None,
    bom: Bom = False,
) -> None:
    """Write a data set as RecordIO, folders or a list, cleaned or merged; or a benchmark as a .bin file."""
    counts = facenoise.pack(
        source,
        destination,
        audit=audit,
        drop_duplicates=drop_duplicates,
        force=force,
        layout=layout,
        overlap=overlap,
        merge=merge,
        bom=bom,
    )
    output.written(destination, counts)
    if audit or overlap:
        from facenoise.data.formats.writing import note_path  # Brings in OpenCV, which --help need not wait for.

        second = f", and {note_path(destination, layout, 'changes_merged.csv').name} those of {merge}" if merge else ""
        print(f"{note_path(destination, layout, 'changes.csv')} lists every change{second}.")


@app.command()
def inspect(
    data: Annotated[Path, Argument(help=_DATA)],
    every_image: Annotated[bool, Option("--all", help="Decode every image, not a sample.")] = False,
    as_json: AsJson = False,
) -> None:
    """Counts, class sizes and faults of a data set."""
    show = output.as_json if as_json else output.inspection
    show(facenoise.inspect(data, every_image=every_image))


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete all that no running job uses, except downloads.")] = False,
    kind: Annotated[str | None, Option(help="Clear only crops, embeddings, records, shards or trials.")] = None,
    as_json: AsJson = False,
) -> None:
    """See what the cache holds, or clear it."""
    show = output.as_json if as_json else output.cache
    show(facenoise.cache(clear=clear, kind=kind))


@app.command()
def align(
    source: Annotated[Path, Argument(help="A folder of photos.")],
    destination: Annotated[Path, Argument(help="A folder for the crops, in the same layout.")],
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
    png: Annotated[bool, Option("--png", help="Write lossless PNG, not JPEG.")] = False,
    bom: Bom = False,
) -> None:
    """Photos to aligned 112×112 crops. Run it again to resume."""
    with _resumable():
        counts = facenoise.align(
            source, destination, weights=weights, landmarks=landmarks, detector=detector, png=png, bom=bom
        )
    output.written(destination, counts)
    print(f"Have a look: {destination / 'contact_sheet.html'}")


@app.command()
def import_vggface2(
    source: Annotated[Path, Argument(help="Raw photos, in one folder for each person.")],
    destination: Records,
    weights: Weights = None,
    landmarks: Landmarks = None,
    detector: Detector = None,
) -> None:
    """Raw VGGFace2 to aligned RecordIO. Run it again to resume."""
    with _resumable():
        counts = facenoise.import_vggface2(source, destination, weights=weights, landmarks=landmarks, detector=detector)
    output.written(destination, counts)


@app.command()
def import_msceleb(
    source: Annotated[Path, Argument(help="A TSV file of 6 or 7 columns.")],
    destination: Records,
    weights: Weights = None,
    detector: Detector = None,
) -> None:
    """MS-Celeb-1M to aligned RecordIO. Run it again to resume."""
    with _resumable():
        output.written(destination, facenoise.import_msceleb(source, destination, weights=weights, detector=detector))


@app.command()
def import_pairs(
    source: Annotated[Path, Argument(help="A benchmark's folder or pair list, with raw photos.")],
    destination: Annotated[Path, Argument(help="A new .bin file.")],
    weights: Weights = None,
    detector: Detector = None,
) -> None:
    """Raw LFW, CFP, AgeDB, CALFW or CPLFW to an aligned .bin benchmark."""
    output.written(destination, facenoise.import_pairs(source, destination, weights=weights, detector=detector))
