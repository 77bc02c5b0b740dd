"""Whether the receipts of the first release, which took missing values for numbers, still vouch for an output.

They do if the sources hold no such value. Reading the sources to find that out is cheaper than running the plan
again, so it is done once, and the answer is kept beside the receipts.
"""

from __future__ import annotations

from contextlib import suppress

from arrayflow.array.commit import edit_document
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.errors import ArrayflowError
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import PRIVATE
from arrayflow.geometry import Grid
from arrayflow.identity.encoding import digest
from arrayflow.runtime import claims
from arrayflow.runtime.operation import Operation
from arrayflow.stores import Store

KEY = f"{PRIVATE}/upgrade.json"
MOST_SEARCHED = 4 * 2**30
"""With a larger source, the plan simply runs again."""

_BLOCK_BYTES = 2**26


def is_from_first_release(home: Store) -> bool:
    """Whether no later release has run a plan on the output at `home`."""
    record = read_document(home, claims.KEY)
    return record is not None and "portable" not in record


def look(operation: Operation) -> None:
    """Set `operation.is_unaffected`."""
    views, home = operation.interpreted, operation.outputs[0].store
    if views and not operation.is_unaffected:
        with suppress(ArrayflowError):  # The run says what is wrong.
            is_noted = (read_document(home, KEY) or {}).get("unaffected") == _name(operation)
            operation.is_unaffected = is_noted or (is_from_first_release(home) and not any(map(_is_affected, views)))


def note(operation: Operation) -> None:
    if operation.is_unaffected:
        fields = {"version": 1, "unaffected": _name(operation)}
        edit_document(operation.outputs[0].store, KEY, lambda document: document.update(fields))


def _name(operation: Operation) -> str:
    return digest(operation.portable, [view.meaning for view in operation.interpreted])


def _is_affected(view: View) -> bool:
    assert view.meaning is not None
    if view.box.size * view.dtype.itemsize > MOST_SEARCHED:
        return True
    cell = list(view.chunks.cell)
    for axis in reversed(range(len(cell))):
        while cell[axis] < view.box.shape[axis] and Grid.over(view.box, tuple(cell))[0].size * 16 <= _BLOCK_BYTES:
            cell[axis] *= 2
    # A jump in longitude may lie between two blocks.
    blocks = (box.grow((int(bool(view.meaning.period)),) * box.ndim) for box in Grid.over(view.box, tuple(cell)))
    return any(view.meaning.matters_to(view.read(box.intersect(view.box), IOContext())) for box in blocks)
