"""Pages that are one file and open offline."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from facenoise.files import staged


def write_page(path: Path, template: str, **values: Any) -> None:
    templates = Environment(loader=PackageLoader("facenoise.report", "."), autoescape=True, trim_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template(f"{template}.html.jinja").render(**values)
    with staged(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def figure_url(figure: Figure, kind: str = "svg") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind)
    return data_url("image/svg+xml" if kind == "svg" else f"image/{kind}", buffer.getvalue())


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
