"""The pieces of notebook views.

Text takes the page's own colour and tints are translucent, so one view suits light and dark
themes. Styles are inline, since notebooks drop `<style>` from outputs that they do not trust.
"""

import html
from collections.abc import Iterable, Sequence
from typing import Any

MOST_ROWS = 16

_RULE = "1px solid rgba(128,128,128,.35)"
_CELL = "padding:2px 14px 2px 0;text-align:left;white-space:nowrap;border:0;max-width:none"


class Html(str):
    """Markup. Anything else that these functions are given is escaped."""


def _markup(content: Any) -> str:
    return content if isinstance(content, Html) else html.escape(str(content))


def _tag(name: str, style: str, *content: Any) -> Html:
    return Html(f'<{name} style="{style}">{"".join(map(_markup, content))}</{name}>')


def card(title: str, summary: str, *parts: Any) -> str:
    """A whole view."""
    heading = _tag("div", "", _tag("b", "margin-right:.6em", title), " ", summary)
    style = (
        f"display:inline-block;box-sizing:border-box;max-width:100%;overflow-x:auto;border:{_RULE};"
        "border-radius:6px;padding:8px 12px;font:13px/1.5 system-ui,sans-serif"
    )
    return str(_tag("div", style, heading, *parts))


def note(text: str) -> Html:
    return _tag("div", "margin-top:4px;opacity:.8", text)


def code(text: str, limit: int = 70) -> Html:
    """Fixed-width text, with the middle cut out if it is long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[-limit // 2 :]}"
    return _tag("span", "font-family:ui-monospace,monospace;font-size:12px", text)


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]], total: int = 0) -> Html:
    """A table of `rows`, which says how many of `total` it leaves out."""

    def row(name: str, style: str, cells: Sequence[Any]) -> Html:
        return _tag("tr", "background:none", *(_tag(name, style, cell) for cell in cells))

    body = [row("td", _CELL, cells) for cells in rows]
    head = row("th", f"{_CELL};font-weight:600;border-bottom:{_RULE}", columns)
    style = "border-collapse:collapse;table-layout:auto;margin:6px 0 0;font:inherit;color:inherit"
    rest = note(f"… and {total - len(body):,} more") if total > len(body) else ""
    return Html(_tag("table", style, head, *body) + rest)


def bar(start: float, stop: float, whole: float, width: int = 96) -> Html:
    """A track that stands for `whole`, filled from `start` to `stop`."""
    left, filled = (100 * x / (whole or 1) for x in (start, stop - start))
    fill = (
        f"display:block;height:10px;margin-left:{left:.3g}%;width:{filled:.3g}%;background:#3d8bd9"
    )
    track = f"display:inline-block;width:{width}px;background:rgba(128,128,128,.25)"
    return _tag("span", track, _tag("span", fill + ";min-width:1px" * (stop > start)))


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
