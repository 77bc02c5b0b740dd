"""Users' functions on their way to workers, and the state that `setup=` gives them there."""

from __future__ import annotations

import os
import pickle
import threading
import uuid
from collections.abc import Callable
from typing import Any

import cloudpickle

from arrayflow.errors import PlanError

_MOST_STATES = 8
_states: dict[object, Any] = {}
_lock = threading.RLock()


def _reset() -> None:
    global _lock
    _lock = threading.RLock()
    _states.clear()


os.register_at_fork(after_in_child=_reset)


class UserFunction:
    """Pickles by value where it must, so lambdas travel. It is unpickled only when called, never on a scheduler."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Callable[..., Any] | bytes = function
        self._identity = uuid.uuid4().hex

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)

    def load(self) -> Callable[..., Any]:
        function = self._function
        if isinstance(function, bytes):
            function = self._function = pickle.loads(function)
        return function

    def once(self, variant: object) -> Any:
        """The function's result, computed once in this process for each `variant`."""
        key = (self._identity, variant)
        with _lock:
            if key not in _states:
                if len(_states) == _MOST_STATES:
                    del _states[next(iter(_states))]
                _states[key] = self()
            return _states[key]

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickled = self._function if isinstance(self._function, bytes) else cloudpickle.dumps(self._function)
        except Exception as error:
            raise PlanError(
                f"the function cannot be sent to workers ({error}); open files, locks and models in setup= instead"
            ) from error
        return {**vars(self), "_function": pickled}
