"""Commits to a branch. If the branch has moved, the commit is rebased, unless it touches what the others changed."""

from __future__ import annotations

import itertools

import numpy as np

from arrayflow.errors import ConfigError, ConflictError
from arrayflow.samples.history import Commit, History, Spans, Stored, united
from arrayflow.samples.index import COUNT, END, NO_RUNS, ROW, Index, joined
from arrayflow.samples.objects import Objects
from arrayflow.samples.schema import DATA, check_names
from arrayflow.stores import retry


def land(history: History, branch: str, base: Commit, mine: Commit, is_sparse: bool, tried: set[str]) -> Commit:
    """Make `mine`, which was drafted on `base`, the head of the branch, and return it as it was committed.

    `tried` collects the versions that were offered. After a lost reply, one of them may have landed after all.
    """
    for _ in retry.attempts():
        head, expected = history.head(branch)
        others = list(itertools.takewhile(lambda each: each.version != base.version, history.ancestors(head)))
        if landed := next((each for each in others if each.version in tried), None):
            return landed
        if others and (others[-1].parent != base.version or any(each._made for each in others)):
            raise _conflict("the table was replaced")
        if is_sparse and head.rows != base.rows:
            raise _conflict("rows were added where this commit assigns past the end")
        new = history.write(_rebased(base, mine, head, others, history.objects))
        tried.add(new.version)
        try:
            history.move(branch, expected, new)
        except ConflictError:
            continue
        return new
    raise ConflictError(f"other writers kept committing to {branch!r}; commit again, and less often")


def _rebased(base: Commit, mine: Commit, head: Commit, others: list[Commit], objects: Objects) -> Commit:
    columns = dict(head._columns)
    for name, old in base._columns.items():
        if not _is_same(mine._columns.get(name), old) and _is_same(theirs := columns.get(name), old):
            assert theirs is not None
            if _is_written(theirs, base, others, objects):
                raise _conflict(f"the column {name!r}, which this commit drops, was written")
            del columns[name]
    for name, own in mine._columns.items():
        before, theirs = base._columns.get(name), columns.get(name)
        before = before if _is_same(before, own) else None
        if before is None and theirs:
            raise _conflict(f"a column {name!r} was added")
        if before and not _is_same(theirs, own):
            if _is_written(own, base, [mine], objects):
                raise _conflict(f"the column {name!r} was dropped")
            continue
        theirs, edits = theirs or Stored.empty(own.field), mine._edits.get(own.field.id, [])
        if (field := theirs.field.united(own.field)) is None:
            raise _conflict(f"the column {name!r} was given another dtype or rank")
        if (row := _shared(edits, [span for each in others for span in each._edits.get(field.id, ())])) is not None:
            raise _conflict(f"column {name!r}, row {row} was changed")
        is_untouched = head.rows == base.rows and (
            not before or theirs.indexes[DATA].entry == before.indexes[DATA].entry
        )
        indexes = {
            track: index if is_untouched else _carried(index, theirs.indexes[track], edits, base, head, objects)
            for track, index in own.indexes.items()
        }
        columns[name] = Stored(field, indexes, max(theirs.size + own.size - (before.size if before else 0), 0))
    try:
        check_names(list(columns))
    except ConfigError as error:
        raise _conflict(f"columns were added, and {error}") from None
    return Commit(head.version, mine.message, head.rows + mine.rows - base.rows, columns, head._sizes, mine._edits)


def _carried(mine: Index, theirs: Index, edits: Spans, base: Commit, head: Commit, objects: Objects) -> Index:
    """Their index, with my edited rows applied to it, and my new rows after theirs."""
    rows = np.fromiter(itertools.chain(*itertools.starmap(range, edits)), np.int64)
    edited, added = mine.locate(rows, objects), np.concatenate([NO_RUNS, *mine.between(base.rows, END, objects)])
    edited[:, COUNT] = 1  # A cell that was emptied counts too.
    added[:, ROW] += head.rows - base.rows
    return theirs.changed(joined(np.concatenate([edited, added])), objects)


def _is_same(first: Stored | None, second: Stored) -> bool:
    return first is not None and first.field.id == second.field.id


def _is_written(column: Stored, base: Commit, commits: list[Commit], objects: Objects) -> bool:
    is_edited = any(each._edits.get(column.field.id) for each in commits)
    return is_edited or any(map(len, column.indexes[DATA].between(base.rows, END, objects)))


def _shared(mine: Spans, theirs: Spans) -> int | None:
    spans = sorted([*united(mine), *united(theirs)])
    return next((after[0] for before, after in itertools.pairwise(spans) if after[0] < before[1]), None)


def _conflict(what: str) -> ConflictError:
    return ConflictError(
        f"{what} by another commit meanwhile; keep yours with branch(name) and commit(), or reset() and redo them"
    )
