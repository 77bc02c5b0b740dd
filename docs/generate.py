"""Writes docs/api.md and configs/job.schema.json from the code. `make docs` runs it."""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import arrayflow as af
import arrayflow.beam
import arrayflow.checkpoint
import arrayflow.dask
import arrayflow.extend
import arrayflow.samples
import arrayflow.xarray
from arrayflow.plan import registry
from arrayflow.plan.jobs.schema import json_schema
from arrayflow.plan.options import DESCRIPTIONS, own_docstring

CHECKOUT = Path(__file__).resolve().parent.parent
MODULES = {
    "af": af,
    "af.plan": af.plan,
    **{each.__name__: each for each in (af.xarray, af.dask, af.beam, af.checkpoint, af.samples, arrayflow.extend)},
}
HEAD = """# API reference

`make docs` writes this page from the docstrings. `**options` of a builder are the
[shared options](#shared-options), which [Plans](plans.md) explains.
"""
SECTIONS = ("Args", "Attributes", "Returns", "Yields", "Raises", "Note", "Examples", "Example")


def reference() -> str:
    parts = [HEAD]
    for prefix, module in MODULES.items():
        parts += [f"## {prefix}\n", *[_shared_options()] * (module is af.plan)]
        members = {name: getattr(module, name) for name in module.__all__}
        # Type aliases have no docstrings, and what `af` has is described there.
        members = {name: each for name, each in members.items() if not typing.get_origin(each)}
        members = {name: each for name, each in members.items() if module is af or each not in (af.Box, af.Lazy)}
        for name, member in sorted(members.items(), key=lambda each: inspect.isclass(each[1])):
            if not inspect.ismodule(member) and not _is_error(member):
                parts += [f"### {prefix}.{name}\n", *_described(name, member)]
        if errors := [f"- `{name}`: {inspect.getdoc(each)}" for name, each in members.items() if _is_error(each)]:
            parts += ["### Errors\n", "\n".join(errors) + "\n"]
    return "\n".join(parts)


def schema() -> str:
    """With a line for each small part, where a line for each token would make thousands."""

    def spelled(value: Any, indent: str) -> str:
        if len(text := json.dumps(value)) <= 200 or not isinstance(value, dict | list):
            return text
        inner = indent + "  "
        if isinstance(value, list):
            return "[\n" + ",\n".join(inner + spelled(item, inner) for item in value) + f"\n{indent}]"
        return (
            "{\n"
            + ",\n".join(f'{inner}"{key}": {spelled(each, inner)}' for key, each in value.items())
            + f"\n{indent}}}"
        )

    return spelled(json_schema(registry.definitions(plugins=False)), "") + "\n"


def _is_error(member: object) -> bool:
    return inspect.isclass(member) and issubclass(member, Exception)


def _described(name: str, member: Any) -> Iterator[str]:
    is_class = inspect.isclass(member)
    if not is_class or name in (
        "Box",
        "Cache",
        "Node",
        "ReadBlocks",
        "WriteBlocks",
    ):  # The others are made by functions.
        yield f"```py\n{textwrap.fill(_call(name, member), 116, subsequent_indent='    ')}\n```\n"
    yield _text(member)
    if not is_class or name in ("Backend", "Cache"):
        return
    own = {key: each for key, each in vars(member).items() if key[0].islower() and key != "expand"}
    lines = []
    plain = [field.name for field in dataclasses.fields(member)] if dataclasses.is_dataclass(member) else []
    for key, each in own.items():
        each = getattr(member, key)
        if (isinstance(each, property) or inspect.isroutine(each)) and each.__doc__:
            head = key if isinstance(each, property) else _call(key, each)
            lines.append(f"- `{head}`: " + textwrap.indent(_text(each), "  ").strip())
        elif key not in plain:
            plain.append(_call(key, each) if inspect.isroutine(each) else key)
    plain = [key for key in plain if f"- `{key}`:" not in _text(member)]  # Those under Attributes are listed already.
    lines[:0] = [textwrap.fill("- " + ", ".join(f"`{key}`" for key in plain), 120, subsequent_indent="  ")] * bool(
        plain
    )
    if lines:
        yield "\n".join(lines) + "\n"


def _call(name: str, function: Any) -> str:
    own = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([each for each in own if each.name != 'self'])}"


def _text(member: object) -> str:
    """A Google-style docstring as Markdown."""
    text = own_docstring(member)
    if re.match(r"\w+\(.*\)$", text):  # what a dataclass says of itself
        return "\n"
    description, *sections = re.split(rf"(?m)^({'|'.join(SECTIONS)}):\n", text)
    parts = [description.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        indented, *rest = re.split(r"(?m)^(?=\S)", body, maxsplit=1)  # Plain paragraphs may follow a section.
        parts += [_section(title, textwrap.dedent(indented).strip()), *map(str.strip, rest)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _section(title: str, body: str) -> str:
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```"
    if title in ("Returns", "Yields", "Note"):
        return f"**{title}:** {body}"
    items = re.sub(r"(?m)^([*\w][\w*., ]*):", r"- `\1`:", body).replace("\n    ", "\n  ")
    return items if title == "Args" else f"**{title}:**\n\n{items}"


def _shared_options() -> str:
    rows = [f"| `{name}` | {text} |" for name, text in DESCRIPTIONS.items()]
    return "\n".join(["### Shared options\n", "| Keyword | Meaning |", "|---|---|", *rows, ""])


GENERATED = {"docs/api.md": reference, "configs/job.schema.json": schema}

if __name__ == "__main__":
    for path, generate in GENERATED.items():
        (CHECKOUT / path).write_text(generate())
