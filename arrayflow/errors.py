"""Every error that arrayflow raises on purpose. All of them pickle."""

from __future__ import annotations

import difflib
import importlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class ArrayflowError(Exception):
    """The base of all arrayflow errors."""


class ConfigError(ArrayflowError, ValueError):
    """An argument or a job file is wrong, or an optional package is missing."""


class PlanError(ConfigError):
    """A plan cannot work as it was asked for."""


class UnsupportedFunctionError(PlanError, TypeError):
    """A function, or one of its keywords, does not work on a Lazy. Callers catch it as either parent."""


class RowError(ConfigError, IndexError):
    """A table has no such row. Callers catch it as either parent."""


class NotFoundError(ArrayflowError):
    """An array, file or chunk is not there."""


class GroupError(NotFoundError):
    """What was to be an array is a group, or many files that each hold one.

    The arguments are the message, and then what `datasets.many.open_group` needs to open it.
    """

    def __str__(self) -> str:
        return str(self.args[0])


class ExistsError(ArrayflowError):
    """Something is already stored where an array was to be created."""


class ConflictError(ArrayflowError):
    """Another writer changed an object first."""


class MissingRankError(ArrayflowError, TimeoutError):
    """A host did not do its part of a checkpoint in time. Callers catch it as either parent."""


class CorruptDataError(ArrayflowError):
    """Stored bytes do not decode."""


class UnsupportedError(ConfigError, CorruptDataError):
    """A file is whole, but uses a feature that we do not read. Callers catch it as either parent."""


class StoreError(ArrayflowError):
    """A store failed or refused a request."""


class TransientError(StoreError):
    """A store failed in a way that may pass."""


class NoBucketError(StoreError, NotFoundError):
    """Callers catch it as either parent."""


class UnwritableError(StoreError, ConfigError):
    """A store cannot make this kind of write safely. Callers catch it as either parent."""


class TaskError(ArrayflowError):
    """Tasks failed. The message lists their boxes, and `__cause__` is the first one's exception."""

    def __reduce__(self) -> tuple[object, ...]:
        # Exceptions lose their cause when pickled, and this one travels from workers to the caller.
        return type(self), self.args, {**vars(self), "__cause__": self.__cause__}


class TargetExistsError(ExistsError, PlanError):
    """A plan's target holds other data. Callers catch it as either parent."""


class Terminated(SystemExit):
    """SIGTERM arrived. It may be raised inside a user's function, where it must not be taken for `sys.exit`."""


@contextmanager
def as_plan_errors() -> Iterator[None]:
    """Meanwhile each refusal of an argument is a PlanError, which is what building a plan raises."""
    try:
        yield
    except PlanError:
        raise
    except ConfigError as error:
        raise PlanError(*error.args).with_traceback(error.__traceback__) from error.__cause__


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{purpose} needs the package {module}; install the extra arrayflow[{extra}] from the checkout, "
            f"wheel or git URL that you installed arrayflow from, for example: pip install '.[{extra}]'"
        ) from error


def warn(message: str) -> None:
    """A UserWarning that points at the first caller outside this package."""
    frame, level, package = sys._getframe(), 1, os.path.dirname(__file__) + os.sep
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
