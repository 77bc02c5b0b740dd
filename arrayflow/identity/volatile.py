"""Recognises values that differ between two processes of one program, such as a start time or a process id.

It is a guess, so it never lets a task be skipped. It makes an in-place plan be refused where it would otherwise count
as a new one, and it lets a worker keep its own values.
"""

from __future__ import annotations

import datetime
import os
import re
import socket
import time
import uuid
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from arrayflow.identity.objects import type_name
from arrayflow.system import temporary_folder

_RECENT_SECONDS = 30 * 86_400
_RANDOM_ID = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}")
_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_TEMPORARY = os.path.join(temporary_folder(), "tmp")  # how the names from `tempfile` start
_BLANK = "<volatile>"
_EARLIEST = max(time.monotonic() - 600, 10)  # It allows ten minutes for what a process does before it loads this.


def steadied(value: Any, folders: Iterable[str]) -> Any:
    """The value, with whatever looks volatile in it replaced. `folders` are those of the program."""
    kind = type(value)
    if kind is str or issubclass(kind, PurePath):
        return _text(str(value), folders)
    if kind is datetime.datetime:
        return (
            _BLANK if value.microsecond and value.year > 1970 and _is_recent(value.timestamp(), time.time()) else value
        )
    if kind is float:
        # A reading of the monotonic clock can be any number, but it is never a round one.
        is_reading = value != round(value, 6) and _is_recent(value, time.monotonic(), time.monotonic() - _EARLIEST)
        return _BLANK if is_reading or _is_recent(value, time.time()) else value
    if kind is int:
        is_time = abs(value) < 2**63 and any(_is_recent(value / unit, time.time()) for unit in (1, 1e3, 1e9))
        return _BLANK if is_time or value == os.getpid() else value
    return _BLANK if kind is uuid.UUID or type_name(value) == "torch.device" else value


def _text(text: str, folders: Iterable[str]) -> str:
    if _DEVICE.fullmatch(text) or text == socket.gethostname() or re.fullmatch(re.escape(_TEMPORARY) + r"\w{8}", text):
        return _BLANK
    for folder in sorted({*folders, os.getcwd()} - {os.sep}, key=len, reverse=True):
        if f"{text}{os.sep}".startswith(folder + os.sep):
            text = _BLANK + text.removeprefix(folder)
    today = datetime.date.today().strftime(r"%Y-?%m-?%d[\dT_:. -]+\d")
    return re.sub(today, _BLANK, _RANDOM_ID.sub(_BLANK, text))


def _is_recent(value: float, now: float, seconds: float = _RECENT_SECONDS) -> bool:
    return now - seconds <= value <= now
