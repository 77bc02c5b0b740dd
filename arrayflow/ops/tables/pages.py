"""Sorted rows of any number, which pass through scratch and through a merge a page at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from arrayflow.identity.encoding import checksum
from arrayflow.ops.labelling.tables import SourceChangedError
from arrayflow.runtime.stage import Arrays, TaskIO


class Page(Protocol):
    """Some rows, in the order of their keys."""

    @property
    def length(self) -> int: ...

    @property
    def last(self) -> Any:
        """The key of the last row."""

    def count_up_to(self, key: Any) -> int: ...

    def cut(self, start: int, stop: int | None = None) -> Self: ...

    def join(self, parts: list[Self]) -> Self: ...

    def merged(self) -> Self:
        """Sorted, with the rows of one key combined if its kind of table does that."""

    def arrays(self) -> dict[str, Any]: ...

    def of(self, arrays: Arrays) -> Self:
        """The page whose `arrays` are among these."""


P = TypeVar("P", bound=Page)


def paged(batches: Iterable[P], none: P, size: int) -> Iterator[P]:
    """Pages of that size, and a last one that may be shorter. Only an only page is empty."""
    held, count = [none], 0
    for batch in batches:
        held.append(batch)
        if (count := count + batch.length) > size:
            rows, whole = none.join(held), (count - 1) // size * size
            held, count = [none.join([rows.cut(whole)])], count - whole
            yield from (rows.cut(start, start + size) for start in range(0, whole, size))
    yield none.join(held)


def save(pages: Iterator[Page], name: str, io: TaskIO) -> None:
    """The object of that name has the last page, and the checksums of the others."""
    page, sums = next(pages), list[str]()
    for following in pages:
        io.save(f"{name}.{len(sums)}", page.arrays())
        sums.append(_checksum(page))
        page = following
    io.save(name, page.arrays() | {"earlier": np.array(sums, "S32")})


def load(name: str, none: P, io: TaskIO) -> Iterator[P]:
    last = io.load(name)
    pages = (_page(name, number, last, none, io) for number in range(len(last["earlier"]) + 1))
    yield from (page for page in pages if page.length)


def share(name: str, none: P, size: int, index: int, count: int, io: TaskIO) -> Iterator[P]:
    """One of `count` equal parts of the rows, which are in pages of that size."""
    last = io.load(name)
    total = len(last["earlier"]) * size + none.of(last).length
    start, stop = index * total // count, (index + 1) * total // count
    for number in range(start // size, -(-stop // size) if start < stop else 0):
        yield _page(name, number, last, none, io).cut(max(start - number * size, 0), stop - number * size)


def _page(name: str, number: int, last: Arrays, none: P, io: TaskIO) -> P:
    if number == len(last["earlier"]):
        return none.of(last)
    if _checksum(page := none.of(io.load(f"{name}.{number}"))) != last["earlier"][number].decode():
        raise SourceChangedError
    return page


def merged(streams: list[Iterator[P]]) -> Iterator[P]:
    """Each batch goes up to the earliest end of a page, so no later page has a row of its objects."""
    heads = {stream: page for stream in streams if (page := next(stream, None)) is not None}
    while heads:
        bound, taken = min(page.last for page in heads.values()), []
        for stream, page in list(heads.items()):
            count = page.count_up_to(bound)
            taken.append(page.cut(0, count))
            if (rest := page.cut(count) if count < page.length else next(stream, None)) is None:
                del heads[stream]
            else:
                heads[stream] = rest
        yield taken[0].join(taken).merged()


def _checksum(page: Page) -> str:
    return checksum("".join(checksum(each.tobytes()) for each in page.arrays().values()).encode())
