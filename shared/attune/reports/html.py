"""Rendering of HTML pages that share one style sheet and load no external resource."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from attune.utils.atomic_io import create_file_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEMPLATES = Environment(
    loader=PackageLoader("attune.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def encode_png_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def encode_figure_uri(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, bbox_inches="tight")
    return encode_png_uri(buffer.getvalue())


def render_fragment(template: str, **values: object) -> Markup:
    """Render `template` with `values` escaped, as HTML that a page can include."""
    return Markup(_TEMPLATES.get_template(template).render(values))


def write_page(path: Path, template: str, **values: object) -> None:
    """Render `template`, which extends `base.html`, with `values`."""
    with create_file_atomically(path) as staged:  # streamed, because a page may embed an image of every scan
        # A file name that is not valid UTF-8 contains surrogates.
        _TEMPLATES.get_template(template).stream(values).dump(str(staged), "utf-8", "backslashreplace")
