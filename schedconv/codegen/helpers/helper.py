"""One piece of support code."""

import re
from dataclasses import dataclass, replace
from textwrap import dedent


@dataclass(frozen=True)
class Helper:
    """A small C function or type. `INDEX` in the text stands for the type of an index."""

    text: str
    needs: tuple[str, ...]  # the helpers that it calls, among other words
    ptx: bool = False  # only a GPU can run it


def helper(text: str, needs: tuple[str, ...] | None = None) -> Helper:
    """A helper that needs those which its code names. Where a name is overloaded, `needs` must say which are meant."""
    words = tuple(re.findall(r"\w+", re.sub("//.*", "", text)))
    return Helper(dedent(text).strip(), words if needs is None else needs)


def gpu_only(text: str, needs: tuple[str, ...] | None = None) -> Helper:
    """A helper that the host build leaves out, since its shim has a twin."""
    return replace(helper(text, needs), ptx=True)
