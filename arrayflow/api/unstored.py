"""The plan of a step that has no target."""

from __future__ import annotations

from typing import Any

from arrayflow.api.lazy import Lazy
from arrayflow.api.plan import Plan, result_view
from arrayflow.expr.decoding import decoded


class UnstoredPlan(Plan):
    """Its readers compute its values for themselves, or else find them in scratch. It cannot run alone."""

    @property
    def output(self) -> Any:
        return Lazy(decoded(result_view(self, "an output")))

    def _repr_html_(self) -> None:  # type: ignore[override]
        """A notebook shows its text instead, since it has no blocks that could be done."""
