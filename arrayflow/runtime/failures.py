"""A task that failed: where it is, and its error in a form that can travel from a worker and be stored."""

from __future__ import annotations

import os
import pickle
import re
import sysconfig
import traceback
from dataclasses import dataclass
from typing import NamedTuple

import cloudpickle

from arrayflow.errors import ArrayflowError
from arrayflow.geometry import Box
from arrayflow.runtime.records import FailedTask, Region
from arrayflow.stores.redaction import redact_all

_MOST_MESSAGE, _MOST_TRACEBACK = 2_000, 10_000  # characters in a run's record

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), "<frozen")
_SOURCE_LINE = re.compile(r'^[ |]*File ".*", line \d+.*\n((?:[ |]{4}(?![ |]*File ").*\n)*)', re.MULTILINE)
_QUOTED = re.compile(r"""('{3}|"{3}|['"])(?:\\.|(?!\1).)*(?:\1|$)""", re.MULTILINE)


class Place(NamedTuple):
    stage: str
    box: Box
    region: Region | None

    def __str__(self) -> str:
        return f"{self.stage} {self.box}"


@dataclass(frozen=True, slots=True)
class Failure:
    place: Place | None  # None if the run could not start or end a step
    cause: Exception
    message: str  # with the line of the user's code that raised it
    traceback: str  # with no credentials

    @classmethod
    def of(cls, place: Place | None, cause: Exception) -> Failure:
        """Call this where the error was raised. Its frames, and the credentials to hide, are known only there."""
        kind = "" if isinstance(cause, ArrayflowError) else f"{type(cause).__name__}: "
        try:
            text = str(cause)
        except Exception:
            text = "(its __str__ fails)"
        return cls(place, cause, redact_all(kind + text) + _raised_at(cause), _traceback(cause))

    def recorded(self) -> FailedTask:
        assert self.place is not None
        return FailedTask(*self.place, self.brief, self.traceback)

    @property
    def brief(self) -> str:
        return _shortened(self.message, _MOST_MESSAGE)

    def __reduce__(self) -> tuple[object, ...]:
        cause = self.cause
        if cause.__traceback__ and not any(
            note.startswith("On the worker") for note in vars(cause).get("__notes__", ())
        ):
            cause.add_note("On the worker:\n" + "".join(traceback.format_tb(cause.__traceback__)).rstrip())
        try:
            pickled = cloudpickle.dumps(cause)
        except Exception:
            pickled = b""
        return _restore, (self.place, pickled, self.message, self.traceback)


def _restore(place: Place | None, pickled: bytes, message: str, text: str) -> Failure:
    try:
        cause = pickle.loads(pickled)
    except Exception:
        # An exception that cannot be pickled must not hide the failure that it stands for.
        (cause := RuntimeError(message)).add_note(f"On the worker:\n{text}")
    return Failure(place, cause, message, text)


def _raised_at(cause: Exception) -> str:
    """The innermost line of the user's own files, or else the line where a library that we called took over."""
    frames = traceback.extract_tb(cause.__traceback__)
    foreign = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    own = [frame for frame in foreign if not frame.filename.startswith(_LIBRARIES)]
    for frame in own[-1:] or ([] if isinstance(cause, ArrayflowError) else foreign[:1]):
        return f" (raised at {frame.filename}:{frame.lineno}, in {frame.name})"
    return ""


def _traceback(cause: Exception) -> str:
    """It starts where our code called other code. Strings in lines of code are left out, as they may be secret."""

    def without_strings(frame: re.Match[str]) -> str:
        code = "".join(line for line in frame[1].splitlines(keepends=True) if line.strip(" |~^\n"))
        return frame[0].removesuffix(frame[1]) + _QUOTED.sub(r"\1...\1", code)

    start = cause.__traceback__
    while start and start.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        start = start.tb_next
    lines = traceback.format_exception(type(cause), cause, start or cause.__traceback__)
    text = _SOURCE_LINE.sub(without_strings, "".join(lines))
    return _shortened(redact_all(text), _MOST_TRACEBACK).rstrip()


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
