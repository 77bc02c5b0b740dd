"""Sorted rows of any number, which pass through scratch and through a merge a page at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from arrayflow.identity.encoding import checksum
from arrayflow.kernels.objects import Rows
from arrayflow.ops.labelling.tables import SourceChangedError
from arrayflow.runtime.operation import Arrays, TaskIO


def paged(batches: Iterable[Rows], none: Rows, size: int) -> Iterator[Rows]:
    """Pages of that size, and a last one that may be shorter. Only an only page is empty."""
    held, count = [none], 0
    for batch in batches:
        held.append(batch)
        if (count := count + len(batch.integers)) > size:
            rows, whole = Rows.join(held), (count - 1) // size * size
            held, count = [Rows.join([rows.cut(whole)])], count - whole
            yield from (rows.cut(start, start + size) for start in range(0, whole, size))
    yield Rows.join(held)


def save(pages: Iterator[Rows], name: str, io: TaskIO) -> None:
    """The object of that name has the last page, and the checksums of the others."""
    page, sums = next(pages), list[str]()
    for following in pages:
        io.save(f"{name}.{len(sums)}", page._asdict())
        sums.append(_checksum(page))
        page = following
    io.save(name, page._asdict() | {"earlier": np.array(sums, "S32")})


def load(name: str, io: TaskIO) -> Iterator[Rows]:
    last = io.load(name)
    pages = (_page(name, number, last, io) for number in range(len(last["earlier"]) + 1))
    yield from (page for page in pages if len(page.integers))


def share(name: str, size: int, index: int, count: int, io: TaskIO) -> Iterator[Rows]:
    """One of `count` equal parts of the rows, which are in pages of that size."""
    last = io.load(name)
    total = len(last["earlier"]) * size + len(last["integers"])
    start, stop = index * total // count, (index + 1) * total // count
    for number in range(start // size, -(-stop // size) if start < stop else 0):
        yield _page(name, number, last, io).cut(max(start - number * size, 0), stop - number * size)


def _page(name: str, number: int, last: Arrays, io: TaskIO) -> Rows:
    if number == len(last["earlier"]):
        return Rows(last["integers"], last["floats"])
    if _checksum(page := Rows(**io.load(f"{name}.{number}"))) != last["earlier"][number].decode():
        raise SourceChangedError
    return page


def merged(streams: list[Iterator[Rows]]) -> Iterator[Rows]:
    """Each batch goes up to the earliest end of a page, so no later page has a row of its objects."""
    heads = {stream: page for stream in streams if (page := next(stream, None)) is not None}
    while heads:
        bound, taken = min(page.last for page in heads.values()), []
        for stream, page in list(heads.items()):
            count = page.count_up_to(bound)
            taken.append(page.cut(0, count))
            if (rest := page.cut(count) if count < len(page.integers) else next(stream, None)) is None:
                del heads[stream]
            else:
                heads[stream] = rest
        yield Rows.join(taken).merged()


def _checksum(page: Rows) -> str:
    return checksum("".join(checksum(np.ascontiguousarray(each).reshape(-1).data) for each in page).encode())
