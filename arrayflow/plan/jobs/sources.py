"""An array as a job file names it: a path, `step:NAME`, or `{path: ..., level: ..., series: ..., select: ...}`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from arrayflow.api.opening import open
from arrayflow.api.plan import Plan, only_step
from arrayflow.errors import ConfigError, suggest
from arrayflow.geometry.axes import find_axes, is_whole
from arrayflow.runtime.bundle import Bundle

STEP_PREFIX = "step:"
KEYS = {
    "path": "A path, a URL or 'step:NAME'.",
    "level": "The level of a multiscale image.",
    "series": "Which of the images in a TIFF file or an OME-Zarr group to read.",
    "select": "The part to read, by axis name or number: an index, 'start:stop[:step]', or a list of indices.",
}


@dataclass(frozen=True)
class ArrayReference:
    path: str
    step: str | None = None
    """Set if the path names a step of the job."""
    level: int | None = None
    series: int | None = None
    select: Mapping[str | int, int | slice | list[int]] = field(default_factory=dict)

    @classmethod
    def parse(cls, written: str | dict[Any, Any], where: str, in_job: bool) -> ArrayReference:
        fields: dict[Any, Any] = {"path": written} if isinstance(written, str) else written
        for key in fields:
            if key not in KEYS:
                raise ConfigError(f"{where}.{key}: unknown key; {suggest(key, KEYS)}")
        path, level, series, select = map(fields.get, KEYS)
        if not isinstance(path, str):
            problem = "this key is missing; add it" if path is None else "it should be one path, URL or 'step:NAME'"
            raise ConfigError(f"{where}.path: {problem}")
        step = path.removeprefix(STEP_PREFIX).strip() if in_job and path.startswith(STEP_PREFIX) else None
        for key, number in (("level", level), ("series", series)):
            if number is not None and not is_whole(number):
                raise ConfigError(f"{where}.{key}: {number!r} is wrong here: it should be a whole number")
            if number and step is not None:
                raise ConfigError(
                    f"{where}.{key}: a step gives only its first array, which for a pyramid is level 0; "
                    "read the stored image by its path in a later job, or add a downsample step"
                )
        if not isinstance(select, dict | None):
            raise ConfigError(f"{where}.select: it should be a dict by axis name, such as {{c: 1, z: '10:200'}}")
        indices = {axis: _index(value, f"{where}.select.{axis}") for axis, value in (select or {}).items()}
        return cls(path, step, level, series, indices)

    @property
    def is_plain(self) -> bool:
        """Whether it is only a path or a step, which a builder takes as it is."""
        return not self.select and (self.step is not None or (self.level is None and self.series is None))

    def resolve(self, plans: Mapping[str, Plan], storage_options: Mapping[str, Any] | None) -> Any:
        """What a builder gets for it."""
        if self.is_plain:
            return self.path if self.step is None else plans[self.step]
        if self.step is None:
            array = open(self.path, level=self.level, series=self.series, storage_options=storage_options)
        else:
            array = _output(self.step, plans[self.step])
        return _selected(array, self.select) if self.select else array


def _index(value: Any, where: str) -> Any:
    if is_whole(value) or (isinstance(value, list) and value and all(map(is_whole, value))):
        return value
    try:
        parts = [int(part) if part.strip() else None for part in value.split(":")] if isinstance(value, str) else []
    except ValueError:
        parts = []
    if len(parts) not in (2, 3) or parts[2:] == [0]:
        raise ConfigError(
            f"{where}: {value!r:.80} is wrong here: it should be an index, 'start:stop', 'start:stop:step' with a step "
            "other than 0, or a list of indices"
        )
    return slice(*parts)


def _output(name: str, plan: Plan) -> Any:
    step = only_step(plan)
    if isinstance(step, Bundle) or step.table:
        raise ConfigError(f"select takes a part of one array, but the step {name!r} writes a dataset or a table")
    return plan.output


def _selected(array: Any, select: Mapping[str | int, Any]) -> Any:
    if not any(array.dims or ()) and not all(map(is_whole, select)):
        raise ConfigError("select names an axis, but the array's axes have no names; use numbers, as in {0: '10:20'}")
    axes = find_axes("select", list(select), array.dims or (None,) * array.ndim)
    for axis, (name, index) in zip(axes, select.items(), strict=True):
        size = array.shape[axis]
        if isinstance(index, slice):
            if not range(size)[index]:
                raise ConfigError(f"select takes nothing of the axis {name!r}, which has {size} elements")
        elif outside := [each for each in (index if isinstance(index, list) else [index]) if not -size <= each < size]:
            raise ConfigError(f"select takes the index {outside[0]} of the axis {name!r}, which has {size} elements")
    return array.isel(dict(select))
