"""The keys of a job file and their types. Their values are checked by the builders."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from arrayflow.array.reduction import Method
from arrayflow.errors import ConfigError, suggest
from arrayflow.plan.filters import Morphology
from arrayflow.plan.reduce import Statistic
from arrayflow.stores.redaction import redact

T = TypeVar("T")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
Number = Annotated[int | float, BeforeValidator(_not_boolean)]
PerAxis: TypeAlias = T | list[T] | dict[str | int, T]
Axes = str | Whole | list[str | Whole]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Step(_Model):
    op: str
    source: str
    target: str

    series: Whole | None = None
    concat_dim: str | None = None
    region: list[Any] | dict[str | int, Any] | str | None = None
    mask: str | None = None
    memory: Number | str | None = None
    block: PerAxis[Whole] | None = None
    scratch: str | None = None
    per: Axes | None = None

    dtype: str | None = None
    chunks: PerAxis[Whole] | None = None
    shards: PerAxis[Whole] | None = None
    sharding: dict[str, Any] | None = None
    format: str | None = None
    compression: str | dict[str, Any] | None = None
    fill_value: Any = None
    dims: list[str] | str | None = None
    origin: PerAxis[Whole] | None = None
    voxel_size: PerAxis[Real] | None = None
    units: PerAxis[str | None] = None
    translation: PerAxis[Real] | None = None
    kind: Literal["image", "labels"] | None = None
    like: str | None = None
    attrs: dict[str, Any] | None = None
    overwrite: bool = False
    durable: bool = True
    storage_options: dict[str, Any] | None = None


class CopyStep(Step):
    source: str | list[str]  # type: ignore[assignment]
    variables: str | list[str] | None = None


class ReduceStep(CopyStep):
    dim: Axes | None = None
    method: Statistic = "mean"
    by: str | list[str | Number] | None = None


class AppendStep(CopyStep):
    dim: str


class _CallingStep(Step):
    function: str
    kwargs: dict[str, Any] | None = None
    drop_axes: Axes | None = None
    setup: str | None = None
    depends_on: str | list[str] | None = None
    resources: dict[str, Any] | None = None
    version: str | Number | None = None


class _PaddingStep(Step):
    boundary: PerAxis[str] = "reflect"
    cval: Number = 0


class _MappingStep(_CallingStep, _PaddingStep):
    source: str | list[str]  # type: ignore[assignment]
    new_axes: dict[str, Whole] | None = None


class MapBlocksStep(_MappingStep):
    halo: PerAxis[Whole] = 0
    trim: bool = True


class BlendStep(_MappingStep):
    patch: PerAxis[Whole]
    overlap: PerAxis[Whole] | None = None
    batch: Whole | None = None


class GaussianStep(_PaddingStep):
    sigma: PerAxis[Real]


class MedianStep(_PaddingStep):
    size: PerAxis[Whole]


class MorphologyStep(Step):
    operation: Morphology
    radius: PerAxis[Whole] = 1
    footprint: Literal["box", "ball"] = "box"


class DistanceStep(Step):
    max_distance: Real
    threshold: Number | None = None


class DownsampleStep(CopyStep):
    factors: PerAxis[Whole] | None = None
    method: Method | None = None
    nodata: Number | None = None


class PyramidStep(CopyStep):
    target: str | None = None  # type: ignore[assignment]
    levels: Whole | None = None
    factors: PerAxis[Whole] | list[PerAxis[Whole]] | None = None
    method: Method | None = None
    nodata: Number | None = None


class _NumberingStep(Step):
    min_size: Whole = 0
    ids: Literal["sequential", "stable"] = "sequential"


class SegmentStep(_NumberingStep):
    threshold: Number | None = None
    connectivity: Whole = 1
    multilabel: bool = False


class WatershedStep(_NumberingStep):
    seeds: str | None = None
    min_depth: Real = 0
    affinities: bool = False
    invert: bool = False
    threshold: Number | None = None
    connectivity: Whole = 1


class SegmentWithStep(_CallingStep, _NumberingStep):
    halo: PerAxis[Whole]
    min_overlap: Real = 0.5


class RelabelStep(Step):
    mapping: str | dict[Whole, Whole]
    columns: list[str] | None = None
    missing: Literal["keep", "zero", "error"] = "keep"
    version: str | Number | None = None


class MeasureStep(Step):
    intensity: str | None = None


class CropsStep(Step):
    image: str | None = None
    margin: PerAxis[Whole] = 0


class OverlayStep(Step):
    target: None = None  # type: ignore[assignment]
    image: str
    name: str = "labels"


STEPS: dict[str, type[Step]] = {
    "copy": CopyStep,
    "map_blocks": MapBlocksStep,
    "downsample": DownsampleStep,
    "pyramid": PyramidStep,
    "segment": SegmentStep,
    "reduce": ReduceStep,
    "append": AppendStep,
    "gaussian": GaussianStep,
    "median": MedianStep,
    "morphology": MorphologyStep,
    "distance": DistanceStep,
    "watershed": WatershedStep,
    "segment_with": SegmentWithStep,
    "blend": BlendStep,
    "relabel": RelabelStep,
    "measure": MeasureStep,
    "crops": CropsStep,
    "overlay": OverlayStep,
}


OF_LABELS = ("measure", "crops", "overlay")


class JobFile(_Model):
    version: Literal[1] = 1
    storage_options: dict[str, Any] | None = None  # for the steps that have none of their own
    steps: dict[str | int, dict[str, Any]] = Field(min_length=1)


def parse_steps(document: Any) -> dict[str, Step]:
    if not isinstance(document, dict):
        raise ConfigError("a job file starts with 'steps:', and has a step on each line under that")
    steps = {}
    job = _validated(JobFile, document, [])
    for name, fields in job.steps.items():
        op = fields.get("op")
        if not isinstance(op, str) or op not in STEPS:
            problem = "is missing" if op is None else f"{op!r} is not an operation"
            raise ConfigError(f"steps.{name}.op: {problem}; {suggest(op or '', STEPS)}")
        if op in OF_LABELS and "source" not in fields and "labels" in fields:  # The builder's own word for it.
            fields["source"] = fields.pop("labels")
        steps[str(name)] = _validated(
            STEPS[op], {"storage_options": job.storage_options, **fields}, ["steps", str(name)]
        )
    return steps


def json_schema() -> dict[str, Any]:
    variable = {"type": "string", "pattern": r"\$\{"}
    scalars = {name: {"anyOf": [{"type": name}, variable]} for name in ("integer", "number", "boolean")}

    def loosened(schema: Any) -> Any:
        """Without titles, and with `${NAME}` allowed for any number, truth value or choice."""
        if isinstance(schema, list):
            return list(map(loosened, schema))
        if not isinstance(schema, dict):
            return schema
        own = {key: loosened(value) for key, value in schema.items() if key != "title"}
        if own.get("type") in scalars and len(own) == 1:
            return {"$ref": f"#/$defs/{own['type']}"}
        return {"anyOf": [own, variable]} if own.get("type") in scalars or "enum" in own else own

    steps = {op: loosened(model.model_json_schema()) for op, model in STEPS.items()}
    shared = {key: steps["segment"]["properties"][key] for key in Step.model_fields}
    for step in steps.values():
        step["properties"] = {
            key: {"$ref": f"#/$defs/{key}"} if shared.get(key) == value else value
            for key, value in step["properties"].items()
        }
    job = loosened(JobFile.model_json_schema())
    job["properties"]["steps"]["additionalProperties"] = {
        "type": "object",
        "required": ["op"],
        "properties": {"op": {"enum": list(STEPS)}},
        "allOf": [{"if": {"properties": {"op": {"const": op}}}, "then": step} for op, step in steps.items()],
    }
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "arrayflow job"}
    return {**head, **job, "$defs": scalars | shared}


M = TypeVar("M", bound=BaseModel)


def _validated(model: type[M], fields: dict[str, Any], path: list[str]) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling is the news.
        errors = sorted(failure.errors(), key=lambda error: error["type"] not in ("extra_forbidden", "invalid_key"))
        key = errors[0]["loc"][0]
        # Each member of a union complains. The one that got furthest is the one that was meant.
        error = max((each for each in errors if each["loc"][0] == key), key=lambda each: len(each["loc"]))
        where = [*path, *map(str, error["loc"][: 1 if path else 2])]
        if error["type"] in ("extra_forbidden", "invalid_key"):
            problem = f"unknown key; {suggest(key, model.model_fields)}"
        elif error["type"] == "missing":
            problem = "this key is missing; add it"
        else:
            text = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            # A credential in the wrong place is still one.
            private = key in ("storage_options", "steps") or "storage_options" in repr(error["input"])
            problem = f"{'this' if private else redact(repr(error['input']))[:80]} is wrong here: {text}"
        raise ConfigError(f"{'.'.join(where)}: {problem}") from None
