"""Operations on single elements. A run of them is computed piece by piece, in buffers that stay in the cache."""

from __future__ import annotations

import functools
import math
import operator
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arrayflow.buffers import borrow
from arrayflow.errors import UnsupportedFunctionError
from arrayflow.expr.broadcasting import Spreading, aligned, broadcast_spec
from arrayflow.expr.node import Node, Reader, Values, compact
from arrayflow.geometry import Box, Index
from arrayflow.identity.encoding import encode

PIECE = 2**18
"""Elements. Smaller pieces would spend more time passing the GIL around than they save in the cache."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """A function that NumPy applies to each element alone."""

    name: str
    function: Callable[..., Any]
    keywords: tuple[tuple[str, Any], ...] = ()
    takes_out: bool = True
    output: int | None = None  # which result to take, of a function that has several

    def __call__(self, *arguments: Any, out: Values | None = None) -> Values:
        keywords = dict(self.keywords)
        if self.takes_out and out is not None:
            keywords["out"] = out
        result = self.function(*arguments, **keywords)
        return np.asarray(result if self.output is None else result[self.output])

    @classmethod
    def of_ufunc(cls, ufunc: np.ufunc, output: int = 0, **keywords: Any) -> Kernel:
        """A ufunc has no code that we can hash, so only those that their package and name identify are taken."""
        name = ufunc.__name__
        if getattr(np, name, None) is not ufunc and getattr(np._core.umath, name, None) is not ufunc:  # type: ignore[attr-defined]
            if not any(each is ufunc for each in vars(sys.modules.get("scipy.special", operator)).values()):
                raise UnsupportedFunctionError(
                    f"the ufunc {name} is not one of NumPy's or SciPy's, so arrayflow cannot tell when it changes; "
                    "call it in a function that you give to map_blocks"
                )
            name = f"scipy.special.{name}"
        return cls(name, ufunc, tuple(sorted(keywords.items())), ufunc.nout == 1, None if ufunc.nout == 1 else output)


def _astype(values: Values, dtype: np.dtype[Any], out: Values | None = None) -> Values:
    if out is None:
        return values.astype(dtype)
    np.copyto(out, values, casting="unsafe")
    return out


def astype(node: Node, dtype: np.dtype[Any]) -> Node:
    if dtype.kind == "O" and node.dtype.kind == "b":
        raise UnsupportedFunctionError(
            "lazy booleans cannot become objects, which is how xarray puts NaN among them in shift, pad and coarsen; "
            "convert them with astype('float32') first"
        )
    return node if dtype == node.dtype else Elementwise(Kernel("astype", _astype, (("dtype", dtype),)), [node])


def apply(ufunc: np.ufunc, *arguments: Any) -> Node:
    return Elementwise(Kernel.of_ufunc(ufunc), arguments)


def where(condition: Any, yes: Any, no: Any) -> Node:
    return Elementwise(Kernel("where", np.where, takes_out=False), [condition, yes, no])


class Elementwise(Spreading):
    """A kernel on nodes, which broadcast, and on scalars, which keep NumPy's rules for Python's and its own."""

    depends_on_shape = False
    is_cheap = True

    def __init__(self, kernel: Kernel, arguments: Sequence[Any]) -> None:
        inputs = aligned([each for each in arguments if isinstance(each, Node)])
        spec, numbers = broadcast_spec(inputs, kernel.name), iter(range(len(inputs)))
        self.name, self.kernel = kernel.name, kernel
        # For each argument: the number of its input, or else None and the scalar.
        self.slots = [(next(numbers), None) if isinstance(each, Node) else (None, each) for each in arguments]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            dtype = kernel(*self.arguments([np.empty(0, each.dtype) for each in inputs])).dtype
            fill = self._fill(inputs, spec.shape)
        kinds = {each.spec.kind for each in inputs if each.dtype.kind != "b"}
        spec = replace(spec, kind="labels" if kinds == {"labels"} and dtype.kind in "iu" else "image")
        parameters = kernel.keywords, kernel.output, encode(self.slots)
        super().__init__(inputs, parameters, dtype=dtype, spec=spec, fill=fill)

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        return [scalar if number is None else inputs[number] for number, scalar in self.slots]

    def _fill(self, inputs: Sequence[Node], shape: Index) -> Any:
        # A statistic, a flat field or an array in memory has values where a sparse input has none.
        if any(each.fill is None or each.shape != shape or each.is_held for each in inputs):
            return None
        try:
            return self.kernel(*self.arguments([each.spec.filled((1,)) for each in inputs]))[0]
        except (ValueError, TypeError):  # such as a negative power of an integer, which the data may never ask for
            return None


class Fused(Node):
    """Elementwise nodes of one shape, of which only the last is read from outside. A `Graph` makes these."""

    name = "fused"
    depends_on_shape = False

    def __init__(self, steps: Sequence[Elementwise]) -> None:
        inner = {step.key for step in steps}
        inputs = {each.key: each for step in steps for each in step.inputs if each.key not in inner}
        super().__init__(list(inputs.values()), spec=steps[-1].spec)
        self.key, self._steps = steps[-1].key, steps
        # A step's result goes into a buffer that no later step still reads.
        uses = Counter(each.key for step in steps for each in step.inputs)
        self._dtypes: list[np.dtype[Any]] = []
        self._buffer: dict[str, int] = {}
        idle: list[int] = []
        for step in steps[:-1]:
            for each in step.inputs:
                uses[each.key] -= 1
                idle += [self._buffer[each.key]] if each.key in inner and not uses[each.key] else []
            # NumPy's clip and round are several passes, so only a true ufunc may write over its own input.
            own = () if isinstance(step.kernel.function, np.ufunc) else {self._buffer.get(i.key) for i in step.inputs}
            if (number := next((n for n in idle if self._dtypes[n] == step.dtype and n not in own), None)) is None:
                self._dtypes.append(step.dtype)
                number = len(self._dtypes) - 1
            else:
                idle.remove(number)
            self._buffer[step.key] = number

    def memory(self, box: Box) -> int:
        widest = max(step.dtype.itemsize for step in self._steps)
        return self.result_bytes(box) + min(box.size, PIECE) * (sum(each.itemsize for each in self._dtypes) + widest)

    def compute(self, box: Box, read: Reader, out: Values | None = None) -> Values:
        inputs = [compact(read(number, part)) for number, part in self.needs(box)]
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        # The work follows the order in memory of the largest input. A first axis keeps results from being scalars.
        order = np.argsort([-abs(stride) for stride in max(inputs, key=np.size).strides], kind="stable")
        inputs = [each.transpose(order)[None] for each in inputs]
        if out is None or shape != box.shape:
            out = borrow(tuple(shape[axis] for axis in order), self.dtype).transpose(np.argsort(order))
        result = out.transpose(order)[None]
        buffers = [borrow((min(result.size, PIECE),), dtype) for dtype in self._dtypes]
        for piece in _pieces(result.shape):
            self._run([each[_within(piece, each.shape)] for each in inputs], result[piece], buffers)
        return out if shape == box.shape else np.broadcast_to(out, box.shape)

    def _run(self, inputs: list[Values], result: Values, buffers: list[Values]) -> None:
        values = {node.key: each for node, each in zip(self.inputs, inputs, strict=True)}
        shaped = [each[: result.size].reshape(result.shape) for each in buffers]
        for step in self._steps:
            out = result if step is self._steps[-1] else shaped[self._buffer[step.key]]
            found = step.kernel(*step.arguments([values[each.key] for each in step.inputs]), out=out)
            if found is not out:
                out[...] = found
            values[step.key] = out


def fused(nodes: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
    """The nodes, in their order, with each run of elementwise ones as one."""
    readers: dict[str, set[str]] = {root.key: {""} for root in roots}  # the runs that read a node; "" for all else
    runs: dict[str, list[Elementwise]] = {}
    for node in reversed(nodes):
        run = ""
        if isinstance(node, Elementwise):
            first, *others = readers[node.key]
            run = first if first and not others and runs[first][0].shape == node.shape else node.key
            runs.setdefault(run, []).append(node)
        for each in node.inputs:
            readers.setdefault(each.key, set()).add(run)
    kept = (node for node in nodes if node.key in runs or not isinstance(node, Elementwise))
    return [Fused(runs[node.key][::-1]) if node.key in runs else node for node in kept]


@functools.lru_cache(64)
def _cut(shape: Index) -> tuple[int, int]:
    """The axis that pieces cut, and their length along it. They have one index of each axis before it."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= PIECE)
    return axis, max(PIECE // max(math.prod(shape[axis + 1 :]), 1), 1)


def _pieces(shape: Index) -> Iterator[tuple[slice, ...]]:
    axis, length = _cut(shape)
    for index in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], length):
            yield (*(slice(at, at + 1) for at in index), slice(start, start + length))


def _within(piece: tuple[slice, ...], shape: Index) -> tuple[slice, ...]:
    return tuple(slice(None) if n == 1 else part for part, n in zip(piece, shape, strict=False))
