"""Pages that are one file and open offline."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from facenoise.files import staged


def write_page(path: Path, template: str, **values: Any) -> None:
    templates = Environment(loader=PackageLoader("facenoise.report", "."), autoescape=True, trim_blocks=True)
    page = templates.get_template(f"{template}.html.jinja").render(**values)
    with staged(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
