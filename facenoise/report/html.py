"""Writes HTML pages that are each a single file and open offline."""

import base64
import io
import re
import shlex
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from facenoise.data.formats.labels import split_column
from facenoise.files import staged

# Every page and plot uses these colours for the noise types, and for nothing else.
COLOURS = {"clean": "#17693a", "closed": "#b8500c", "open": "#7437a6"}
# These colours are for benchmarks, recipes and other series. They avoid the noise types' green, orange and purple.
OTHER_COLOURS = ("#175fb0", "#1d232a", "#d81b60", "#17becf", "#b5a300", "#8a949e", "#7fb2f0", "#f4a3c0")


def fill_page(template: str, **values: Any) -> str:
    """Return the page TEMPLATE.html.jinja filled with `values`, which are escaped."""
    templates = Environment(loader=PackageLoader("facenoise.report", "pages"), autoescape=True, trim_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters["counted"] = counted
    templates.filters["with_code"] = _with_code
    return templates.get_template(f"{template}.html.jinja").render(colours=COLOURS, **values)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Write the result of `fill_page` to `path`."""
    page = fill_page(template, **values)
    with staged(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def figure_url(figure: Figure, file_format: str = "svg") -> str:
    """Return the figure as a data URL. `file_format` is "svg" or "png"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=160)
    media_type = "image/svg+xml" if file_format == "svg" else f"image/{file_format}"
    return data_url(media_type, buffer.getvalue())


def data_url(media_type: str, content: bytes) -> str:
    """Return a URL that contains `content`, so that the page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def name_of_set(source: Path) -> str:
    """Return a data set's name for a title. It includes the parent folder, since many sets are called train.rec."""
    return "/".join(source.resolve().parts[-2:]).lstrip("/")


def counted(count: int, singular: str, plural: str = "") -> str:
    """Return a count with its noun, such as "1 image" or "1,200 images"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def shell_command(*words: str | Path, program: str = "facenoise") -> str:
    """Return a command that can be pasted in any folder, because each `Path` in it is made absolute."""
    return shlex.join([program, *(str(word.resolve()) if isinstance(word, Path) else word for word in words)])


def beside(source: Path, purpose: str) -> Path:
    """Return a path beside a data set, for a command to write to. For faces/ and "cleaned", it is faces-cleaned."""
    location, _ = split_column(source.resolve())
    return location.with_name(f"{location.stem if location.is_file() else location.name}-{purpose}")


def _with_code(sentence: str) -> Markup:
    """Return a sentence that was written for the console, with its `quoted commands` set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))
