"""Reads Google-style docstrings."""

from __future__ import annotations

from typing import NamedTuple

from arrayflow.plan.options import own_docstring


class Docstring(NamedTuple):
    description: str
    arguments: dict[str, str]
    """By what stands before the colon, which may be several names, as in "boundary, cval"."""

    def of_argument(self, name: str) -> str:
        """The description of one argument on one line, or "" if it has none."""
        for names, text in self.arguments.items():
            if name in (each.strip(" *") for each in names.split(",")):
                return " ".join(text.split())
        return ""


def docstring_of(function: object) -> Docstring:
    """A docstring that does not parse is all description, so that a slip in it does not stop an operation."""
    from docstring_parser import ParseError, google  # Workers import the builders, and need none of this.

    text = own_docstring(function)
    try:
        parsed = google.parse(f"\n{text}")  # The parser takes the indentation from the lines after the first.
    except ParseError:
        return Docstring(text, {})
    gap = "\n\n" if parsed.blank_after_short_description else "\n"
    description = gap.join(filter(None, [parsed.short_description, parsed.long_description]))
    return Docstring(description, {each.arg_name: each.description or "" for each in parsed.params})
