"""The keywords that every builder takes, and the checks that every builder makes."""

from __future__ import annotations

import functools
import inspect
import json
import os
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from arrayflow.api.array import Array, view_of
from arrayflow.api.lazy import Lazy, node_of
from arrayflow.api.opening import open
from arrayflow.api.plan import Plan, only_step, renewed, result_view
from arrayflow.api.unstored import UnstoredPlan
from arrayflow.array.attributes import checked_attributes, writable
from arrayflow.array.creating import missing_groups, with_place_format
from arrayflow.array.fitting import Arrangement, arrangement, chosen_format, seen_as
from arrayflow.array.inheriting import Inheritance
from arrayflow.array.interpreting import coding_of
from arrayflow.array.levels import if_readable
from arrayflow.array.specs import SpecOptions, check_keywords, checked_dims, checked_dtype, derive_spec
from arrayflow.array.stored import StoredVolume
from arrayflow.array.transactions import is_bound
from arrayflow.array.view import View
from arrayflow.array.volume import HeldVolume
from arrayflow.datasets.dataset import Dataset
from arrayflow.datasets.labelled import from_xarray, is_labelled
from arrayflow.datasets.links import GRID_MAPPING
from arrayflow.datasets.many import is_file_list, listed, open_files, open_group
from arrayflow.errors import ConfigError, GroupError, PlanError, warn
from arrayflow.expr.calling import checked_files
from arrayflow.expr.mask import Mask
from arrayflow.expr.node import Node
from arrayflow.formats import ome
from arrayflow.formats.conventions import FILL
from arrayflow.formats.documents import dump_document, read_document
from arrayflow.formats.layout import MARK
from arrayflow.formats.nodes import new_array
from arrayflow.formats.spec import Spec
from arrayflow.formats.units import in_one_unit
from arrayflow.geometry import Box, Dims, Frame, Index
from arrayflow.geometry.axes import Axes, PerAxis, Region, cell_shape, find_axes, find_region, is_whole, per_axis
from arrayflow.geometry.sizes import format_bytes, parse_bytes
from arrayflow.identity.encoding import digest
from arrayflow.ops.barriers import Barriers
from arrayflow.plan.repairing import repaired
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.intermediate import as_intermediate, nowhere
from arrayflow.runtime.intermediate import named as named_intermediate
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.ordering import overlap
from arrayflow.runtime.target import Target
from arrayflow.stores import Location, Store, open_store
from arrayflow.stores.urls import shared_options

Source = Location | Array | Lazy | Plan | NDArray[Any]
Labelled = Source | Any
"""A source that may also be a dataset: a Zarr group, one or many NetCDF files, or an xarray Dataset or DataArray."""
Destination = Location | Array

_MANY_OBJECTS, _TINY_BYTES = 100_000, 16 * 1024
_PLACING = ("origin", "voxel_size", "translation", "like")


class Options(SpecOptions, total=False):
    """The keywords of every builder. Those of `af.create` apply to a target that is a URL."""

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
        self.name, self.options, self._builder = builder.__name__, options, builder
        self.again: Callable[[], Plan] | None = None  # for a dataset: makes the same call
        self.sources: list[View] = []  # all that it has opened
        self.lineage = ""  # see `Target.lineage`
        self._own: dict[str, str] = {}  # the builder's own keywords, where they shape its target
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

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, ConfigError) and not isinstance(error, PlanError):
            raise PlanError(*error.args).with_traceback(trace) from error.__cause__

    @property
    def rounding(self) -> bool:
        """Whether the user asked for a cast."""
        return self.options.get("dtype") is not None

    def view(self, value: Source, role: str = "source") -> View:
        if is_labelled(value):
            raise ConfigError(f"the {role} of {self.name} is one array, not a dataset; give a variable's path or Array")
        if isinstance(value, Lazy):
            return self._expression(node_of(value), role)
        if isinstance(value, Plan):
            value = Array(result_view(value, f"the {role} of {self.name}"))
        elif isinstance(value, np.ndarray):
            return View.of(HeldVolume(value))
        elif isinstance(value, str | os.PathLike):
            series = self.options.get("series") if role == "source" else None
            value = open(value, series=series, storage_options=self.options_for(value))
        if not isinstance(value, Array):
            raise ConfigError(f"a {role} is a path, URL, Array, Lazy, plan or NumPy array, not {type(value).__name__}")
        if is_bound(view_of(value)):
            raise ConfigError(f"a plan cannot use {value.url} through a transaction; commit that, and give the array")
        self.sources.append(view_of(value))
        return view_of(value)

    def _expression(self, node: Node, role: str) -> View:
        # A new target's fill value is what the expression makes of fill, but nobody wants -100 outside a mask.
        fill = node.spec.fill_value
        if role == "source" and self.options.get("mask") is not None and node.dtype.kind in "iufcb" and fill == fill:
            return self.barriers.view(node, spec=replace(node.spec, fill_value=node.dtype.type(0)))
        return self.barriers.view(node)

    def source(self, value: Source, rename: bool = True) -> View:
        """The source's view. It takes the names in `dims=`, so that other keywords can use them."""
        view = self.view(value)
        if self.options.get("concat_dim") is not None:
            raise ConfigError(f"concat_dim= is for many NetCDF files, but {view.volume.url} is one array; leave it out")
        if view.volume.spec.format == "tiff":  # Its no-data value and its place may be corrected.
            self._descends_from(view.volume.identity, view.placement)
        if self.options.get("series") is not None and not isinstance(value, str | os.PathLike):
            raise ConfigError("series= is for a source that is a path; give it to af.open instead")
        if rename and self.options.get("dims") is not None:
            return replace(view, frame=replace(view.frame, dims=checked_dims(self.options["dims"], view.box.ndim)))
        return view

    def either(self, source: Labelled, target: object, rename: bool = True, **keywords: Any) -> View | Dataset:
        """The source's view, or the dataset that it is. `keywords` are the builder's own, with `variables`."""
        concat_dim = self.options.get("concat_dim")
        self._own = {name: str(value) for name, value in keywords.items() if name != "variables"}
        if is_labelled(source):
            found = from_xarray(source)
        elif is_file_list(source):
            found = open_files(
                listed([open_store(each, options=self.options_for(each)) for each in source]),
                concat_dim,
                keywords["variables"],
            )
        elif isinstance(source, Plan) and isinstance(only_step(source), Bundle):
            found = cast(Bundle, only_step(renewed(source))).output
        else:
            try:
                view = self.source(source, rename)
            except GroupError as group:
                found = open_group(group, concat_dim, keywords["variables"])
                if not found.variables:
                    raise
            else:
                if keywords["variables"] is not None:
                    raise ConfigError(f"variables= is for a dataset, but {view.volume.url} is one array; leave it out")
                return view
        if target is None and self.name != "pyramid":
            raise ConfigError(f"{self.name} needs a target for a dataset; give it one")
        if not is_labelled(source):
            self.repeat(source, target, keywords)
        if not found.variables:
            raise ConfigError(f"{found.url} has no variables; check the source")
        if self.options.get("series"):
            raise ConfigError(f"series= is for a TIFF file, but {found.url} is a dataset; leave it out")
        if concat_dim is not None and not found.is_many:
            raise ConfigError(f"concat_dim= is for many NetCDF files, but {found.url} is one dataset; leave it out")
        self.sources += [variable.view for variable in found.variables.values()]
        if found.is_many:
            self._descends_from(found.url)
        return found.select(keywords["variables"]).checked()

    def _descends_from(self, *source: object) -> None:
        """Lets the target follow the source's metadata, for as long as the same keywords describe it."""
        given = [name for name in SpecOptions.__annotations__ if self.options.get(name) is not None]
        self.lineage = digest(self.name, source, given, self._own)

    def repeat(self, source: object, target: object, keywords: Mapping[str, Any]) -> None:
        """Have the plan built again for each use, whatever the working directory is by then."""

        def absolute(value: object) -> object:
            if is_file_list(value):
                return list(map(absolute, value))
            is_path = isinstance(value, str | os.PathLike) and "://" not in str(value)
            return open_store(cast(Location, value)).url if is_path else value

        options = {name: absolute(v) if name in ("mask", "scratch") else v for name, v in self.options.items()}
        self.again = functools.partial(self._builder, absolute(source), absolute(target), **keywords, **options)

    def per(self, dims: Dims) -> Index:
        return find_axes("per", self.options.get("per"), dims)

    def store(self, url: Location) -> Store:
        """A place that the plan writes to."""
        store = open_store(url, durable=self.options.get("durable", True), options=self.options_for(url))
        store.check_writable()
        return store

    def files(self, depends_on: Sequence[Location]) -> tuple[Store, ...]:
        return checked_files(open_store(file, options=self.options_for(file)) for file in depends_on)

    def format(self, store: Store, natural: Spec) -> str:
        like = self.options.get("like")
        model = natural if like is None else self.view(like, "like=").spec
        dtype = model.dtype if self.options.get("dtype") is None else checked_dtype(self.options["dtype"])
        return chosen_format(replace(model, dtype=dtype), with_place_format(store, self.options, model.format))

    def spec(self, store: Store, natural: Spec) -> Spec:
        """The spec of a new target, where `natural` is what it inherits."""
        if self.options.get("like") is not None:
            like = self.view(self.options["like"], "like=").spec
            if len(like.shape) != len(natural.shape):
                raise ConfigError(f"like= has {len(like.shape)} axes, but the target has {len(natural.shape)}")
            natural = replace(like, shape=natural.shape)
        return derive_spec(natural, with_place_format(store, self.kept_wholes(store, natural), natural.format))

    def kept_wholes(self, store: Store, natural: Spec) -> dict[str, Any]:
        """The options, where -1 in chunks= and shards= is what it was before the source grew."""
        options, wanted = dict(self.options), self._whole_axes(natural)
        if wanted and not options.get("overwrite"):
            with if_readable():
                for name, sizes in (read_document(store, MARK) or {}).get("wholes", {}).items():
                    if name in wanted and len(sizes) == len(natural.shape):
                        own = per_axis(name, options[name], self._dims(natural), [None] * len(sizes))
                        kept = {axis: sizes[axis] or -1 for axis in wanted[name]}
                        options[name] = {axis: n for axis, n in enumerate(own) if n is not None} | kept
        return options

    def with_wholes(self, target: Target, natural: Spec) -> Target:
        spec = target.view.spec
        wholes = {
            name: [n if axis in axes else None for axis, n in enumerate(getattr(spec, name) or ())]
            for name, axes in self._whole_axes(natural).items()
        }
        return replace(target, wholes=wholes)

    def _whole_axes(self, natural: Spec) -> dict[str, list[int]]:
        found = {}
        for name in ("chunks", "shards"):
            with suppress(ConfigError):  # Making the spec says what is wrong with it.
                sizes = per_axis(name, self.options.get(name), self._dims(natural), [None] * len(natural.shape))
                found[name] = [axis for axis, size in enumerate(sizes) if is_whole(size) and size == -1]
        return {name: axes for name, axes in found.items() if axes}

    def _dims(self, natural: Spec) -> Dims:
        given = self.options.get("dims")
        return natural.frame.dims if given is None else checked_dims(given, len(natural.shape))

    def target(self, value: Destination | None, natural: Spec, carry: Inheritance | None = None) -> Target:
        """The target for values in `natural.box`. A new one gets the attributes of `carry`."""
        if isinstance(value, Array):
            return self._opened(view_of(value), natural)
        if not isinstance(value, str | os.PathLike | None):
            raise ConfigError(f"a target is a path, a URL or a writable Array, not {type(value).__name__}")
        if natural.format == "tiff" and not (carry and (carry.whole or FILL in carry.added)):
            natural = replace(natural, fill_value=natural.dtype.type(0))  # It does not inherit the no-data value.
        if value is None:
            store = nowhere(uuid.uuid4().hex)
            spec = derive_spec(natural, {**self.options, "format": "zarr3"})
            return as_intermediate(self.new_target(store, "", spec, natural, carry))
        spec = self.spec(store := self.store(value), natural)
        missing_groups(store, spec.format)
        warn_unless_ome(store, f"{self.name} writes one plain array")
        return self.repaired(self.with_wholes(self.new_target(store, "", spec, natural, carry), natural))

    def repaired(self, target: Target) -> Target:
        return repaired(target, self.name, self.options, self.sources, self._is_revised)

    def _is_revised(self) -> bool:
        """Whether the first release made something else of the sources."""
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
        natural: Spec,
        carry: Inheritance | None,
        axes: Arrangement | None = None,
    ) -> Target:
        """The array at `path` in `folder`. With no path, the folder is all the target's own."""
        axes, is_replaced = axes or arrangement(spec), any(self.options.get(name) is not None for name in _PLACING)
        attributes = carry.attributes(natural, spec.take(axes), axes, is_replaced) if carry else {}
        if (mapping := attributes.get(GRID_MAPPING)) and not (
            (around := folder.parent()) and around.names(str(mapping))
        ):
            warn(
                f"the CRS of the source is in the variable {mapping}, which {folder.url} will be without; to keep it, "
                "give the plan the whole dataset, with variables="
            )
        if path or spec.format == "precomputed":  # An image's group has these, or no place for them.
            attributes = {name: value for name, value in attributes.items() if name not in ome.OF_IMAGE}
        attributes = json.loads(dump_document(attributes | checked_attributes(self.options.get("attrs") or {})))
        layout, documents = new_array(spec.take(axes), attributes, folder.locate(path), path)
        volume = StoredVolume(folder.child(path or layout.path), layout, writable=True)
        view = View.of(volume).remap(seen_as(spec.box, axes)).move_to(natural.origin)
        encoded = {key: dump_document(document) for key, document in documents.items()}
        group = folder if layout.path and not path else None
        target = Target(view, spec.origin, encoded, attributes, bool(self.options.get("overwrite")), group)
        default = None if FILL in attributes else self.default_fill(carry, spec.dtype)
        return replace(target, image=folder if path else None, lineage=self.lineage, default_fill=default)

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
            for source, box in (part for view in sources for part in view.reach(view.box)):
                # Creating a target may clear its folder, so then it must not share one with a source at all.
                inside = target.documents is not None and source.volume.lies_in(target.folder)
                if inside or overlap((source, box), (target.view, target.view.box)):
                    raise ConfigError(
                        f"the target {target.folder.url} overlaps the source {source.volume.url}, so tasks would "
                        "overwrite what others read; write to a different target"
                    )
            self.check_target(target)

    def check_target(self, target: Target) -> None:
        target.check()

    def plan(self, operation: Operation) -> Plan:
        if operation.is_intermediate:
            named_intermediate(operation, f"{self.name} has no target, and cannot be fused into what reads it")
            return UnstoredPlan((operation,))
        self.warn_of_tiny_chunks(operation)
        return Plan((operation,))

    def warn_of_tiny_chunks(self, operation: Operation) -> None:
        view = operation.targets[0].view
        size = view.volume.spec.object_bytes
        if view.objects.count >= _MANY_OBJECTS and size < _TINY_BYTES:
            operation.notes.append(
                f"{view.volume.url} will have {view.objects.count:,} tiny chunks or shards of {format_bytes(size)}, "
                "each a file and a request; use larger chunks=, or shards="
            )
            warnings.warn(operation.notes[-1], stacklevel=4)

    def _opened(self, view: View, natural: Spec) -> Target:
        url = writable(view.volume).url
        for name in (*SpecOptions.__annotations__, "like", "attrs"):
            given = self.options.get(name)
            if given is not None and name != "dims" and not (name == "dtype" and checked_dtype(given) == view.dtype):
                raise ConfigError(f"{name}= describes a new target, but {url} exists; leave it out, or give a URL")
        if view.box.shape != natural.shape:
            raise ConfigError(
                f"the target {url} has shape {view.box.shape}, but the result has shape {natural.shape}; "
                "give a view of that shape, or a URL"
            )
        if view.casts or set(view.map.steps) - {1}:
            raise ConfigError(f"a target cannot be a view of {url} with steps or astype(); apply them to the source")
        return Target(replace(view.move_to(natural.origin), producer=None), view.box.start)


def named(view: View, dims: Dims) -> Dims:
    return tuple(own or other for own, other in zip(view.frame.dims, dims, strict=True))


def warn_unless_ome(target: Store, reason: str) -> None:
    """For a plan that writes no OME-Zarr image."""
    if target.name.lower().endswith(".ome.zarr"):
        warn(f"{target.url} will be no OME-Zarr image, since {reason}; make one with af.plan.pyramid of an array")
