"""The few places where job files mean something else than ruamel.yaml would make of them."""

from __future__ import annotations

import re
from typing import Any

from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner


class JobResolver(VersionedResolver):
    """The library's YAML 1.2, where dates and names that only look like numbers, such as 0x1F or 1_2.5, are text."""

    @property
    def processing_version(self) -> tuple[int, int]:
        """Also after `%YAML 1.1`, by which 010 would be eight, 10:20 would be 620, and `no` would be false."""
        return (1, 2)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and re.fullmatch(r"[-+]?\.[0-9]+[eE][0-9]+", value):
            value = "0.5"  # The library misses that .5e3 is a number.
        tag = super().resolve(kind, value, implicit)
        name = str(tag).rpartition(":")[2]
        is_text = (
            name in ("timestamp", "value")
            or (name == "int" and not all(map(str.isdigit, value.lstrip("+-").split("_"))))
            or (name == "float" and "_" in value)
        )
        return self.DEFAULT_SCALAR_TAG if is_text else tag


class JobScanner(Scanner):
    """A key needs no space before a bracket or comma, as in `{chunks:[4, 8], mask:}`."""

    def fetch_plain(self) -> None:
        is_key = self.allow_simple_key and self.flow_context[-1:] == ["{"]
        super().fetch_plain()
        token, reader = self.tokens[-1], self.reader
        if is_key and token.value.endswith(":") and token.value != ":" and reader.peek() in ",[]{}":
            # The library took the colon for a part of the key, so it is put back.
            token.value = token.value[:-1].rstrip()
            reader.pointer, reader.index, reader.column = reader.pointer - 1, reader.index - 1, reader.column - 1
