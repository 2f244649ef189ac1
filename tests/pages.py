"""Finds the Python blocks of the README and the manual."""

import pathlib
import re
import textwrap

ROOT = pathlib.Path(__file__).parent.parent

_BLOCK = re.compile(
    r"(?P<skip>^[ \t]*<!-- not run: \S.*-->\n)?"
    r"^(?P<indent>[ \t]*)```(?:python|py)\b.*\n(?P<code>(?:.*\n)*?)(?P=indent)```",
    re.MULTILINE,
)


def python_blocks(page, *, skipped=False):
    """The blocks to run, or with `skipped` the others, padded to keep their line numbers."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, match.start("code")) + textwrap.dedent(match["code"])
        for match in _BLOCK.finditer(text)
        if bool(match["skip"]) == skipped
    ]
