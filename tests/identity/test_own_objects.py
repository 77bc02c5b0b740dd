"""A user's function that holds arrayflow's own objects keeps its fingerprint when arrayflow is edited."""

import functools
import importlib
import inspect
import types

import numpy as np
import pytest

import arrayflow as af
from arrayflow.identity.encoding import digest
from arrayflow.identity.fingerprint import fingerprint
from arrayflow.identity.names import public_name

MODULES = ["", ".plan", ".xarray", ".dask", ".beam", ".checkpoint", ".samples"]

# Finished work depends on these. If a class moves, add its module to `_RELEASED_AS`, and leave this table alone.
CLASSES = {
    "array.cache": "Cache",
    "array.handle": "Array",
    "array.transactions": "Transaction",
    "api.lazy": "Lazy",
    "errors": "ArrayflowError ConfigError ConflictError CorruptDataError ExistsError NotFoundError PlanError "
    "StoreError TaskError UnsupportedFunctionError",
    "geometry.box": "Box",
    "runtime.plan": "Plan",
    "runtime.records": "FailedTask RecordedStep RunRecord",
    "runtime.reports": "Cleaning Report Status Verification",
    "expr.node": "extend.Node",
    "xarray.accessor": "xarray.Accessor",
    "xarray.backend": "xarray.Backend",
    "beam": "beam.Block beam.ReadBlocks beam.WriteBlocks",
    "checkpoint.leaves": "checkpoint.Shard",
    "checkpoint.pending": "checkpoint.Pending",
    "samples.columns": "samples.Column",
    "samples.history": "samples.Commit samples.Diff",
    "samples.streaming": "samples.Stream",
    "samples.table": "samples.Selection samples.Table",
}
HOMES = {name: f"arrayflow.{module}" for module, names in CLASSES.items() for name in names.split()}


def public(test):
    modules = [importlib.import_module(f"arrayflow{suffix}") for suffix in MODULES]
    found = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {name: each for name, each in found.items() if test(each)}


def edited(function, module):
    """The function after a new docstring and a move to another module."""
    code = function.__code__.replace(co_consts=("Another docstring.", *function.__code__.co_consts[1:]))
    made = types.FunctionType(code, vars(importlib.import_module(module)), closure=function.__closure__)
    made.__qualname__, made.__module__ = function.__qualname__, module
    return made


def test_each_public_function_is_known_by_its_public_name():
    functions = public(inspect.isfunction)
    assert {"arrayflow.open", "arrayflow.samples.open", "arrayflow.plan.copy"} < set(functions)
    assert {name: public_name(each) for name, each in functions.items()} == {name: name for name in functions}
    assert len({fingerprint(each) for each in functions.values()}) == len(functions)


def test_an_edit_and_a_move_change_nothing():
    array = af.create("a.zarr", 4, dtype="uint8")
    assert fingerprint(edited(af.open, "arrayflow.errors")) == fingerprint(af.open)
    for name in ("read", "__getitem__"):
        moved = types.MethodType(edited(getattr(af.Array, name), "arrayflow.errors"), array)
        assert fingerprint(moved) == fingerprint(getattr(array, name))


def test_a_method_still_counts_by_its_name_and_its_array():
    a, b = (af.create(name, 4, dtype="uint8") for name in ("a.zarr", "b.zarr"))
    assert len({fingerprint(each) for each in (a.read, a.write, b.read)}) == 3


def test_a_private_function_that_computes_values_counts_by_its_code():
    filters = importlib.import_module("arrayflow.plan.filters")
    assert fingerprint(edited(filters._ranked, filters.__name__)) != fingerprint(filters._ranked)


@pytest.mark.parametrize("name", sorted({*HOMES, *(n.removeprefix("arrayflow.") for n in public(inspect.isclass))}))
def test_a_public_class_is_hashed_as_it_first_was(name):
    kind = functools.reduce(getattr, name.split("."), af)
    assert fingerprint(kind) == digest(type(kind).__name__, ((HOMES[name], "", ""), kind.__name__))


def test_a_plan_counts_by_what_it_writes_and_not_by_our_classes(monkeypatch):
    source = af.create("a.zarr", 4, dtype="uint8", chunks=2)

    def planned(target="b.zarr", gain=2, **options):
        return af.plan.map_blocks(lambda x: np.multiply(x, gain), source, target, **options)

    plan = planned()
    before = fingerprint(plan)
    monkeypatch.setattr(type(plan._operations[0]), "__module__", "arrayflow.errors")
    plan._operations[0].new_field = 1
    assert fingerprint(plan) == fingerprint(planned()) == before
    others = planned("c.zarr"), planned(gain=3), planned(region=[slice(0, 2)])
    assert len({before, *map(fingerprint, others)}) == 4
