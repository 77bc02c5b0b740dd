"""Makes users' text safe to show: escaped in the HTML of notebooks, and free of control codes on terminals."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

_MOST_CHARACTERS = 300
_CELL = "text-align:left;padding:1px 14px 1px 0;vertical-align:top"


def text(value: object) -> str:
    spelled = _encodable(str(value))
    cut = spelled if len(spelled) <= _MOST_CHARACTERS else f"{spelled[:_MOST_CHARACTERS]}..."
    return html.escape(cut)


def _encodable(words: str) -> str:
    return words.encode(errors="backslashreplace").decode()


def printable(line: str) -> str:
    return "".join(sign if sign.isprintable() else "?" for sign in line)


def folded(title: object, lines: str) -> str:
    """A title that opens to show the lines in full."""
    return f"<details><summary>{text(title)}</summary><pre>{html.escape(_encodable(lines))}</pre></details>"


def card(title: object, *parts: str) -> str:
    """`parts` are HTML. The classes keep MathJax from reading dollar signs."""
    style = "font-family:sans-serif;font-size:13px;margin:4px 0 10px;overflow-wrap:anywhere"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}"><b>{text(title)}</b>{"".join(parts)}</div>'


def table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> str:
    """With no headings, the first column has them."""
    lines = ["".join(f'<th style="{_CELL}">{text(name)}</th>' for name in headings)] if headings else []
    for first, *rest in rows:
        lead = f'<td style="{_CELL}{"" if headings else ";opacity:.7;white-space:nowrap"}">{text(first)}</td>'
        lines.append(lead + "".join(f'<td style="{_CELL}">{text(value)}</td>' for value in rest))
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in lines)
    return f'<table style="margin:4px 0;font-size:inherit;border-collapse:collapse">{body}</table>'
