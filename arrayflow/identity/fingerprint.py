"""A fingerprint of a function that changes with what it computes, and is the same in a new process."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from arrayflow.identity.encoding import digest
from arrayflow.identity.lasting import FirstRelease, Lasting
from arrayflow.identity.survey import Opaque, Survey
from arrayflow.identity.walk import Checksums, Walk

_TOO_DEEP = digest("too deeply nested")


@dataclass(frozen=True, slots=True)
class Fingerprint:
    hash: str
    portable: str  # the same wherever the arrays that the function captures are stored
    parts: dict[str, str] = field(default_factory=dict)  # a hash of each captured name, to say which one changed
    context: dict[str, str] = field(default_factory=dict)  # the versions of packages, and what else `hash` lacks
    opaque: tuple[Opaque, ...] = ()

    # The rest is worked out only for plans that work in place.
    lasting: Lasting | None = None
    ancestors: tuple[str, ...] = ()  # the hashes that it had in this process, before calls of it filled its caches
    released: str = ""  # what `hash` was in the first release
    is_data: bool = False  # whether it is only numbers, text and arrays, whose hashes no upgrade changes


class Inspection:
    """One look at a value, and at all that it leads to."""

    def __init__(self, value: object, checksums: Checksums | None = None) -> None:
        self.value, self.survey = value, Survey(checksums)
        try:
            portable = self.survey.visit(value)
            whole = portable if self.survey.is_builtin else Walk(self.survey.checksums).visit(value)
        except RecursionError:
            whole = portable = _TOO_DEEP
            self.survey.opaque.append(Opaque("objects that are nested too deeply"))
        parts = {str(part): found for part, found in self.survey.parts.items()}
        self.fingerprint = Fingerprint(whole, portable, parts, self.survey.context, tuple(self.survey.opaque))

    def for_in_place(self) -> Fingerprint:
        survey = self.survey
        try:
            lasting, released = (
                Lasting.of(self.value, survey.checksums),
                FirstRelease(survey.checksums).visit(self.value),
            )
        except RecursionError:
            return self.fingerprint
        return replace(self.fingerprint, lasting=lasting, released=released, is_data=survey.is_data)


def fingerprint(value: object) -> str:
    return Inspection(value).fingerprint.hash


class NoChecksums(Checksums):
    """Spares reading arrays, for a look whose hashes are not used."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: int) -> tuple[object, str]:
        return None, ""
