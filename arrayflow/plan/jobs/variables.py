"""`${NAME}` in the values of a job file. It is replaced after the YAML is parsed, so a value stays one value."""

from __future__ import annotations

import re
from collections.abc import Mapping

from arrayflow.errors import ConfigError

_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^{}\n]*))?\}", re.ASCII)
_STAND_INS = "\U0010fff0\U0010fff1"  # for private use
_HIDE, _SHOW = str.maketrans("{}", _STAND_INS), str.maketrans(_STAND_INS, "{}")


def hidden(text: str) -> str:
    """The file with other signs for the braces of references, at which YAML would end a value in [...] or {...}."""
    return _REFERENCE.sub(lambda match: match[0].translate(_HIDE), text)


def shown(text: str) -> str:
    return text.translate(_SHOW)


def substituted(text: str, variables: Mapping[str, str], line: int) -> str:
    def value(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if match[0] == "${":
            raise ConfigError(
                f"line {line}: write a variable as ${{NAME}} or ${{NAME:-default}}, and a plain ${{ as $${{"
            )
        # An empty value is refused too, since ${OUT}/raw.zarr would then lie in the root.
        if (found := variables.get(match[1]) or match[2]) is None:
            raise ConfigError(
                f"line {line}: {match[1]} is not set, or is empty; set it, or write ${{{match[1]}:-default}}"
            )
        return str(found)

    return re.sub(rf"\$\$\{{|{_REFERENCE.pattern}|\$\{{", value, shown(text), flags=re.ASCII)
