"""Pages that are one file and open offline."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from facenoise.files import staged

# By noise type, on every page and in every plot. Nothing else is drawn in these.
COLOURS = {"clean": "#17693a", "closed": "#b8500c", "open": "#7437a6"}
# For benchmarks, recipes and the like: no green, orange or purple.
OTHER_COLOURS = ("#175fb0", "#1d232a", "#d81b60", "#17becf", "#b5a300", "#8a949e", "#7fb2f0", "#f4a3c0")


def fill_page(template: str, **values: Any) -> str:
    """TEMPLATE.html.jinja with the `values`, which are escaped."""
    templates = Environment(loader=PackageLoader("facenoise.report", "pages"), autoescape=True, trim_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template(f"{template}.html.jinja").render(colours=COLOURS, **values)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Writes what `fill_page` gives to `path`."""
    page = fill_page(template, **values)
    with staged(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def figure_url(figure: Figure, file_format: str = "svg") -> str:
    """The figure as a data URL, in "svg" or "png"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format)
    media_type = "image/svg+xml" if file_format == "svg" else f"image/{file_format}"
    return data_url(media_type, buffer.getvalue())


def data_url(media_type: str, content: bytes) -> str:
    """A URL that holds `content` itself, so that the page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def name_of_set(source: Path) -> str:
    """For a title. It has the folder's name too, since many a set is called images or train.rec."""
    return "/".join(source.resolve().parts[-2:]).lstrip("/")
