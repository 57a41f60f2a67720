"""Pages that are one file and open offline."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from facenoise.files import staged


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fill TEMPLATE.html.jinja with `values`, which are escaped, and write it to `path`."""
    templates = Environment(loader=PackageLoader("facenoise.report", "."), autoescape=True, trim_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template(f"{template}.html.jinja").render(**values)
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
