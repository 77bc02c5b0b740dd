"""What a result depends on besides the plan's fingerprint and the objects that a task reads.

That is the versions of the packages that a function uses, the shapes of the arrays that it captures, and which
values of the sources are missing. Each receipt holds them by name. They are kept out of the fingerprint so
that outputs of the first release stay done.
"""

from __future__ import annotations

import warnings

from arrayflow import system
from arrayflow.array.attributes import Attributes
from arrayflow.array.view import View
from arrayflow.expr.functions import UserFunction
from arrayflow.identity.encoding import digest
from arrayflow.identity.fingerprint import fingerprint
from arrayflow.identity.survey import Opaque
from arrayflow.runtime.operation import Operation

MEANING = "the set of missing values of a source"


def context_of(operation: Operation) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in (each for function in operation.functions for each in function.fingerprints):
        for name, value in each.context.items():
            found[name] = value if found.get(name, value) == value else digest(found[name], value)
    if views := operation.interpreted:
        found[MEANING] = digest([view.meaning for view in views])
    own = {target.volume.identity for target in operation.targets}
    shapes = [
        _described(view, operation, function.reads_attributes)
        for function in operation.functions
        for view in function.captured
        if view.volume.identity not in own
    ]
    return found | ({"the shape or metadata of a captured array": digest(shapes)} if shapes else {})


def hidden(operation: Operation) -> list[tuple[UserFunction, str]]:
    """The objects that we cannot see into, but for handles of files that `depends_on` names."""

    def is_covered(opaque: Opaque) -> bool:
        paths = [path if "://" in path else system.real_path(path) for path in opaque.paths if "\0" not in path]
        return any(f"{path}/".startswith(f"{file.url}/") for path in paths for file in operation.files)

    return [
        (function, opaque.description)
        for function in operation.functions
        for each in function.fingerprints
        for opaque in each.opaque
        if not is_covered(opaque)
    ]


def warn_of_hidden(operation: Operation) -> None:
    """Once for each function."""
    for function, description in hidden(operation):
        if not function.warned:
            function.warned.add(description)
            outcome = "a second run is refused" if operation.in_place else "every run does all its tasks again"
            warnings.warn(
                f"arrayflow cannot see into {description}, so it cannot tell whether {function.name} still computes "
                f"the same, and {outcome}; pass version=, and change that whenever the result would change",
                stacklevel=5,
            )


def _described(view: View, operation: Operation, with_attributes: bool) -> str:
    attributes = fingerprint(dict(Attributes(view.volume))) if with_attributes else None
    facts = view.volume.meaning(), view.placement, view.box, view.frame, view.chunks.cell
    return digest(*facts, attributes, aliases=operation.aliases)
