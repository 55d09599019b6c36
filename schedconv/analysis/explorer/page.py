"""Puts the data, the style and the scripts together as one file that needs no server and no network."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from string import Template

from ...errors import printable

_SCRIPTS = "dom", "tree", "block", "code", "steps", "beside", "graph", "main"


@dataclass(frozen=True)
class Page:
    """What `kernel.explore` made. A notebook shows it in place."""

    html: str = field(repr=False)
    path: Path | None

    def _repr_html_(self) -> str:
        """The page in a frame, which keeps its style and its scripts apart from the notebook's."""
        style = "width: 100%; height: 760px; border: 0; resize: vertical"
        source = html.escape(self.html)
        return f'<iframe title="Explorer" sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def page_text(title: str, data: Mapping[str, object]) -> str:
    """The page's HTML. A user's names stand only in the title and in JSON with no `<`, and are set as text."""

    def read(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

    script = "".join(['"use strict";\n', *(read(f"{name}.js") for name in _SCRIPTS)])
    return Template(read("page.html")).substitute(
        title=html.escape(printable(title)),
        style=read("page.css"),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
