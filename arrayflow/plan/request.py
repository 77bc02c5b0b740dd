"""One call of a builder: the keywords that all builders take, and the arrays that they stand for."""

from __future__ import annotations

import functools
import inspect
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array, view_of
from arrayflow.api.lazy import Lazy, node_of
from arrayflow.api.opening import open
from arrayflow.api.plan import Plan, result_view
from arrayflow.api.unstored import UnstoredPlan
from arrayflow.array.creating import missing_groups, with_place_format
from arrayflow.array.fitting import Arrangement, chosen_format
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import coding_of
from arrayflow.array.specs import SpecOptions, check_keywords, checked_dims, checked_dtype, derive_spec
from arrayflow.array.transactions import is_bound
from arrayflow.array.view import View
from arrayflow.array.volume import HeldVolume
from arrayflow.datasets.labelled import is_labelled
from arrayflow.datasets.many import is_file_list
from arrayflow.errors import ConfigError, PlanError
from arrayflow.expr.calling import checked_files
from arrayflow.expr.mask import Mask
from arrayflow.expr.volume import Computed
from arrayflow.formats.conventions import FILL
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import in_one_unit
from arrayflow.geometry import Box, Dims, Frame, Index
from arrayflow.geometry.axes import Axes, PerAxis, Region, cell_shape, find_axes, find_region
from arrayflow.geometry.sizes import parse_bytes
from arrayflow.identity.encoding import digest
from arrayflow.ops.barriers import Barriers
from arrayflow.plan.checks import check_overlap, warn_of_rereads, warn_of_tiny_chunks, warn_unless_ome
from arrayflow.plan.fills import spec_of_expression, with_default_fill
from arrayflow.plan.repairing import repaired
from arrayflow.plan.targets import existing_array, planned_array
from arrayflow.plan.whole_axes import noting_whole_axes, with_stored_lengths
from arrayflow.runtime.intermediate import as_intermediate, nowhere
from arrayflow.runtime.intermediate import named as named_intermediate
from arrayflow.runtime.operation import Operation, producer_of
from arrayflow.runtime.target import Target
from arrayflow.stores import Location, Store, open_store
from arrayflow.stores.sources import is_stored
from arrayflow.stores.urls import shared_options

Source = Location | Array | Lazy | Plan | NDArray[Any]
Labelled = Source | Any
"""A source that may also be a dataset: a Zarr group, one or many NetCDF files, or an xarray Dataset or DataArray."""
Destination = Location | Array


class Options(SpecOptions, total=False):
    """The keywords of every builder. Those of `af.create` apply to a target that is a URL.

    Example:
        >>> from typing import Unpack
        >>> from arrayflow.extend import Destination, Options, Source
        >>> def to_bytes(source: Source, target: Destination, **options: Unpack[Options]) -> af.Plan:
        ...     return af.plan.copy(af.lazy(source).clip(0, 255).astype("uint8"), target, **options)
        >>> report = to_bytes(np.array([-1, 300]), "bytes.zarr", chunks=1).run()
    """

    series: int | None
    concat_dim: str | None
    region: Region | None
    mask: Source | None
    memory: int | str | None
    block: PerAxis[int] | None
    scratch: Location | None
    per: Axes | None
    like: Array | Location | None
    attrs: Mapping[str, Any] | None
    overwrite: bool
    durable: bool
    storage_options: Mapping[str, Any] | None


class Request:
    """One call of a builder. As a context manager, it makes every refusal of an argument a PlanError."""

    def __init__(
        self, builder: Callable[..., Plan], options: Mapping[str, Any], target: object, *sources: object
    ) -> None:
        self.name, self.options, self.builder = builder.__name__, options, builder
        self.again: Callable[[], Plan] | None = None  # For a dataset: it calls the builder again.
        self.sources: list[View] = []  # all that it has opened
        self._source: View | None = None  # the one that a new target takes after
        self.lineage = ""  # see `Target.lineage`
        self.own_keywords: dict[str, str] = {}  # the builder's own keywords, where they shape its target
        with self:
            own = [name for name in inspect.signature(builder).parameters if name != "options"]
            check_keywords(self.name, options, [*own, *Options.__annotations__])
            self.budget = parse_bytes("memory", "512MiB" if options.get("memory") is None else options["memory"])
            self.barriers = Barriers(self.budget)
            others = [options.get(name) for name in ("mask", "like", "scratch")]
            sources = tuple(each for source in sources for each in (source if is_file_list(source) else [source]))
            self.options_for = shared_options(options.get("storage_options"), target, *sources, *others)

    def __enter__(self) -> Request:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, ConfigError) and not isinstance(error, PlanError):
            raise PlanError(*error.args).with_traceback(traceback) from error.__cause__

    @property
    def rounding(self) -> bool:
        """Whether the user asked for a cast."""
        return self.options.get("dtype") is not None

    def view(self, value: Source, role: str = "source") -> View:
        if is_labelled(value):
            raise ConfigError(f"the {role} of {self.name} is one array, not a dataset; give a variable's path or Array")
        if isinstance(value, Lazy):
            is_masked = role == "source" and self.options.get("mask") is not None
            return self.barriers.view(node_of(value), spec=spec_of_expression(node_of(value), is_masked))
        if isinstance(value, Plan):
            value = Array(result_view(value, f"the {role} of {self.name}"))
        elif isinstance(value, np.ndarray):
            return View.of(HeldVolume(value))
        elif is_stored(value):
            series = self.options.get("series") if role == "source" else None
            value = open(value, series=series, storage_options=self.options_for(value))
        if not isinstance(value, Array):
            raise ConfigError(
                f"the {role} is a path, URL, Array, Lazy, plan or NumPy array, not {type(value).__name__}"
            )
        if is_bound(view_of(value)):
            raise ConfigError(f"a plan cannot use {value.url} through a transaction; commit that, and give the array")
        self.sources.append(view_of(value))
        return view_of(value)

    def source(self, value: Source, rename: bool = True) -> View:
        """The source's view. It takes the names in `dims=`, so that other keywords can use them."""
        view = self.view(value)
        if self.options.get("concat_dim") is not None:
            raise ConfigError(f"concat_dim= is for many NetCDF files, but {view.volume.url} is one array; leave it out")
        self._source = view
        self.note_expression(view)
        if view.volume.spec.format == "tiff":  # Its no-data value and its place may be corrected.
            self.descends_from(view.volume.identity, view.placement)
        if self.options.get("series") is not None and not isinstance(value, str | os.PathLike):
            raise ConfigError("series= is for a source that is a path; give it to af.open instead")
        if rename and self.options.get("dims") is not None:
            return replace(view, frame=replace(view.frame, dims=checked_dims(self.options["dims"], view.box.ndim)))
        return view

    def note_expression(self, source: View) -> None:
        """If the source is an expression, let the target take the dtype and the fill value that an edit gives it."""
        if isinstance(source.volume, Computed):
            self.descends_from("expression", _first_stored(source))

    def descends_from(self, *source: object) -> None:
        """Note which source the target is made from, so that a rerun with these keywords may update its metadata."""
        given = [name for name in SpecOptions.__annotations__ if self.options.get(name) is not None]
        self.lineage = digest(self.name, source, given, self.own_keywords)

    def per(self, dims: Dims) -> Index:
        return find_axes("per", self.options.get("per"), dims)

    def store(self, url: Location) -> Store:
        """A place that the plan writes to."""
        store = open_store(url, durable=self.options.get("durable", True), options=self.options_for(url))
        store.check_writable()
        return store

    def files(self, depends_on: Sequence[Location]) -> tuple[Store, ...]:
        return checked_files(open_store(file, options=self.options_for(file)) for file in depends_on)

    def format(self, store: Store, default_spec: Spec) -> str:
        like = self.options.get("like")
        model = default_spec if like is None else self.view(like, "like=").spec
        dtype = model.dtype if self.options.get("dtype") is None else checked_dtype(self.options["dtype"])
        return chosen_format(replace(model, dtype=dtype), with_place_format(store, self.options, model.format))

    def spec(self, store: Store, default_spec: Spec) -> Spec:
        """The spec of a new target, where `default_spec` is what it inherits."""
        if self.options.get("like") is not None:
            like = self.view(self.options["like"], "like=").spec
            if len(like.shape) != len(default_spec.shape):
                raise ConfigError(f"like= has {len(like.shape)} axes, but the target has {len(default_spec.shape)}")
            default_spec = replace(like, shape=default_spec.shape)
        elif self._source:
            earlier = functools.partial(open, store.url, storage_options=self.options_for(store.url))
            default_spec = with_default_fill(default_spec, self._source, self.name, self.options, earlier)
        return derive_spec(
            default_spec,
            with_place_format(store, with_stored_lengths(self.options, store, default_spec), default_spec.format),
        )

    def target(self, value: Destination | None, default_spec: Spec, carry: Inheritance | None = None) -> Target:
        """The target for values in `default_spec.box`. A new one gets the attributes of `carry`."""
        if isinstance(value, Array):
            return existing_array(self.options, view_of(value), default_spec)
        if not isinstance(value, str | os.PathLike | None):
            raise ConfigError(f"a target is a path, a URL or a writable Array, not {type(value).__name__}")
        if default_spec.format == "tiff" and not (carry and (carry.whole or FILL in carry.added)):
            default_spec = replace(
                default_spec, fill_value=default_spec.dtype.type(0)
            )  # It does not inherit the no-data value.
        if value is None:
            store = nowhere(uuid.uuid4().hex)
            spec = derive_spec(default_spec, {**self.options, "format": "zarr3"})
            return as_intermediate(self.new_target(store, "", spec, default_spec, carry))
        spec = self.spec(store := self.store(value), default_spec)
        missing_groups(store, spec.format)
        warn_unless_ome(store, f"{self.name} writes one plain array")
        return self.repaired(
            noting_whole_axes(self.options, self.new_target(store, "", spec, default_spec, carry), default_spec)
        )

    def repaired(self, target: Target) -> Target:
        return repaired(target, self.name, self.options, self.sources, self._is_revised)

    def _is_revised(self) -> bool:
        """Whether the first release read the sources' values or coordinates differently."""
        frames = [view.frame for view in self.sources]
        return (
            any(volume.spec.is_revised for view in self.sources for volume in view.volumes)
            or any(in_one_unit(frame, frame.space)[0] != frame.voxel_size for frame in frames)
            or any(not coding_of(view).is_plain for view in self.sources)
        )

    def new_target(
        self,
        folder: Store,
        path: str,
        spec: Spec,
        default_spec: Spec,
        carry: Inheritance | None,
        axes: Arrangement | None = None,
    ) -> Target:
        """`planned_array`, with what this request knows of its sources."""
        target = planned_array(self.options, folder, path, spec, default_spec, carry, axes)
        default = None if FILL in target.attributes else self.default_fill(carry, spec.dtype)
        return replace(target, lineage=self.lineage, default_fill=default)

    def default_fill(self, carry: Inheritance | None, dtype: np.dtype[Any]) -> Any:
        """NetCDF's default fill value, if the target has numbers of a file that uses it."""
        return carry and carry.default_fill(dtype)

    def region(self, target: Target, dims: Dims) -> Box:
        """The region, in the operation's coordinates. `dims` names the axes that the target does not."""
        own = Box.of(target.view.box.shape, target.origin)
        found = find_region(self.options.get("region"), own, named(target.view, dims))
        return found.shift(a - b for a, b in zip(target.view.box.start, own.start, strict=True))

    def mask(self, bounds: Box, frame: Frame) -> Mask | None:
        given = self.options.get("mask")
        given = given.filled(0) if isinstance(given, np.ma.MaskedArray) else given
        return None if given is None else Mask.over(self.view(given, "mask"), bounds, frame)

    def block(self, view: View, dims: Dims) -> Index | None:
        """The block that the user asked for. An axis that a dict leaves out is one stored object long."""
        given = self.options.get("block")
        if given is None or view.volume.spec.hashing:
            return None
        return cell_shape("block", given, named(view, dims), view.box.shape, view.objects.cell)

    def common(self) -> dict[str, Any]:
        """The fields that all operations fill alike."""
        scratch = self.options.get("scratch")
        return {
            "name": self.name,
            "budget": self.budget,
            "tiling_key": digest(self.budget, self.options.get("block")),
            "scratch": None if scratch is None else self.store(scratch),
        }

    def check(self, sources: Sequence[View], targets: Sequence[Target]) -> None:
        """Refuse targets that would damage a source, or data that is not ours."""
        for target in targets:
            check_overlap(sources, target)
            self.check_target(target)

    def check_target(self, target: Target) -> None:
        target.check()

    def plan(self, operation: Operation) -> Plan:
        if operation.is_intermediate:
            named_intermediate(operation, f"{self.name} has no target, and cannot be fused into what reads it")
            return UnstoredPlan((operation,))
        warn_of_tiny_chunks(operation)
        warn_of_rereads(operation)
        return Plan((operation,))


def _first_stored(view: View) -> str | None:
    """The identity of the first array that is read for the view, be it through barriers."""
    for base in view.bases:
        if not base.volume.is_intermediate:
            if base.volume.store:
                return base.volume.identity
        elif (producer := producer_of(base)) and (found := _first_stored(producer.sources[0])):
            return found
    return None


def named(view: View, dims: Dims) -> Dims:
    return tuple(own or other for own, other in zip(view.frame.dims, dims, strict=True))
