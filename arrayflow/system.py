"""Everything that depends on the operating system."""

from __future__ import annotations

import os
from collections.abc import Callable


def on_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
