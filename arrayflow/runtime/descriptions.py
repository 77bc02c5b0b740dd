"""What each plan that wrote a target was made of, so that a later one can tell how it differs."""

from __future__ import annotations

from collections.abc import Iterator

from arrayflow.array.commit import edit_document
from arrayflow.errors import CorruptDataError
from arrayflow.formats.documents import Document, read_document
from arrayflow.formats.layout import PRIVATE
from arrayflow.identity.encoding import Named, digest, encode
from arrayflow.identity.lasting import PYTHON
from arrayflow.runtime import claims
from arrayflow.runtime.operation import Operation
from arrayflow.stores import Store

VERSION = 1
_FOLDER = f"{PRIVATE}/plans"
_MOST_SHOWN = 60  # characters of a parameter's value; a longer one is stored as a hash
_MOST_APPLICATIONS = 8


def parts_of(operation: Operation) -> dict[str, str]:
    """A value for each thing that goes into the fingerprint, by its name in a message. A hash starts with "#"."""
    aliases = operation.aliases
    found = {"the operation": operation.name}
    for name, value in _named("other parameters", operation.parameters):
        text = encode(value, aliases)
        is_shown = len(text) <= _MOST_SHOWN and not hasattr(value, "HASHED_AS")
        found[f"the parameter {name}"] = text if is_shown else f"#{digest(text)}"
    for number, array in enumerate(operation.arrays):
        role = f"source {number}" if number < len(operation.sources) else "the target"
        found[f"the view or encoding of {role}"] = f"#{digest(array, aliases=aliases)}"
    for function in operation.functions:
        holder = f"the virtual array {function.name}" if function.is_hashed_alone else function.name
        prefix = "" if function is operation.function else f"in {holder}, "
        if function.given_version is not None:
            found[prefix + function.version_name] = repr(function.given_version[:_MOST_SHOWN])
        else:
            found["Python"] = PYTHON
            found |= {prefix + name: f"#{each}" for name, each in function.code.parts.items()}
        found |= {prefix + name: f"#{each}" for name, each in function.keywords.parts.items()}
    return found


def load(store: Store, fingerprint: str) -> Document:
    """It is empty for a plan of the first release, and if the file is lost, damaged or from a newer release."""
    try:
        document = read_document(store, f"{_FOLDER}/{fingerprint}.json") or {}
    except CorruptDataError:
        return {}
    return document if document.get("version") == VERSION else {}


def save(operation: Operation, fingerprint: str, application: Document | None) -> None:
    """Describe the plan of that fingerprint. `application` is how a plan that works in place is recognised."""
    store, key = operation.outputs[0].store, f"{_FOLDER}/{fingerprint}.json"
    store = store if application else store.child("", durable=False)  # Losing it then costs only the reasons.

    def describe(document: Document) -> None:
        document.setdefault("version", VERSION)
        document.setdefault("parts", parts_of(operation))
        if application and application not in (known := document.setdefault("applications", [])):
            known[1:] = [*known[1:], application][1 - _MOST_APPLICATIONS :]

    if known := load(store, fingerprint):
        if application is None or application in known.get("applications", ()):
            return
    else:
        # A description goes when its claim has gone. The claims are read last, since a run makes its claim first.
        names = set(store.names(_FOLDER))
        claimed = {f"{each.fingerprint}.json" for each in claims.read_claims(store)} if names else set()
        for name in names - claimed:
            store.clear(f"{_FOLDER}/{name}")
    try:
        edit_document(store, key, describe)
    except CorruptDataError:
        store.clear(key)
        edit_document(store, key, describe)


def _named(name: str, value: object) -> Iterator[tuple[str, object]]:
    items = value.items if isinstance(value, Named) else value if isinstance(value, dict) else None
    if items is None:
        yield name, value
    for own, item in (items or {}).items():
        yield from _named(own, item)
