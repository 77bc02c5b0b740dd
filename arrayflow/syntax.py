"""Parses Python text while other threads may be doing the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def despite_threads(parse: Callable[[], _T]) -> _T:
    """Call `parse`, a function that uses `ast.parse` and has no side effects.

    Python 3.11.7 and some other releases keep one count of the parser's depth for all threads, and fail a parse that
    another one interrupts (https://github.com/python/cpython/issues/106905). A lock would not help, since the
    other parse may be the user's own `np.load`.
    """
    while True:
        try:
            return parse()
        except SystemError as error:
            if "recursion depth mismatch" not in str(error):
                raise
