"""Random expressions, built once on NumPy arrays and once on Lazies."""

import warnings
from typing import NamedTuple

import numpy as np
import scipy.ndimage as ndi
from numpy.lib.stride_tricks import sliding_window_view

import arrayflow as af

DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float32", "float64"]
UNARY = ["negative", "abs", "sqrt", "exp", "sin", "floor", "isnan", "square", "sign", "invert", "log1p", "tanh"]
BINARY = ["add", "subtract", "multiply", "true_divide", "floor_divide", "maximum", "fmin", "greater", "equal"]
BINARY += ["hypot", "remainder", "bitwise_xor", "logical_and", "arctan2"]
EXACT = ["min", "max", "nanmin", "nanmax", "any", "all", "count_nonzero", "median", "nanmedian", "ptp"]
ROUNDED = ["sum", "nansum", "mean", "nanmean", "var", "nanstd", "std", "nanvar"]


class Step(NamedTuple):
    text: str
    function: object
    operands: tuple
    is_exact: bool = True
    """False if floats may differ in rounding. Such a step comes last, since a comparison would magnify that."""


def random_data(rng, shape):
    dtype = np.dtype(rng.choice(DTYPES))
    if dtype.kind == "f":
        data = rng.normal(0, 30, shape).round(int(rng.integers(3)))
        data = np.where(rng.random(shape) < rng.choice([0, 0, 0.1]), np.nan, data)
    else:
        data = rng.integers(0 if dtype.kind in "bu" else -100, 2 if dtype.kind == "b" else 100, shape)
    data = np.asarray(data).astype(dtype)
    if shape and rng.random() < 0.3:  # Some chunks are then absent.
        data[: shape[0] * 2 // 3] = 0
    return data


def _axes(rng, ndim):
    choice = rng.random()
    if choice < 0.25 or not ndim:
        return None
    return int(rng.integers(-ndim, ndim)) if choice < 0.7 else tuple(int(n) for n in rng.permutation(ndim)[:2])


def _index(rng, shape):
    def item(n):
        kind, (a, b) = rng.random(), sorted(rng.integers(0, n + 1, 2).tolist())
        if kind < 0.15:
            return int(rng.integers(-n, n))
        if kind < 0.3:
            return rng.integers(0, n, 3).tolist()
        return (
            slice(None)
            if kind < 0.5
            else slice(a, b + 1)
            if kind < 0.75
            else slice(None, None, int(rng.choice([-3, -1, 2])))
        )

    key = [item(n) for n in shape]
    if rng.random() < 0.2:
        key.insert(int(rng.integers(len(key) + 1)), None)
    return tuple(key)


def _shape(rng, shape):
    """Two neighbouring axes merged, or one split."""
    at = int(rng.integers(len(shape)))
    if rng.random() < 0.5:
        return (*shape[:at], -1, *shape[at + 2 :])
    first = int(rng.choice([n for n in range(1, shape[at] + 1) if shape[at] % n == 0]))
    return (*shape[:at], first, shape[at] // first, *shape[at + 1 :])


def _spread(block, other, size):
    return ndi.maximum_filter(np.nan_to_num(block.astype(float)), size, mode="nearest") - other


def _mapped(x, y, halo, mode):
    if isinstance(x, af.Lazy):
        return x.map_blocks(_spread, y, halo=halo, boundary=mode, dtype=float, kwargs={"size": 2 * halo + 1})
    x, y = np.broadcast_arrays(x, y)
    return ndi.maximum_filter(np.nan_to_num(x.astype(float)), 2 * halo + 1, mode=mode) - y


def random_step(rng, values):
    i, j = (len(values) - 1 - min(int(rng.geometric(p)) - 1, len(values) - 1) for p in (0.7, 0.3))
    shape, ndim = values[i].shape, values[i].ndim
    axis, axes, keep = int(rng.integers(max(ndim, 1))), _axes(rng, ndim), bool(rng.random() < 0.5)
    scalar = [2, -1.5, np.float32(0.5), np.int16(3), True][rng.integers(5)]
    n, order = int(rng.integers(1, 4)), rng.permutation(ndim).tolist()
    unary, binary, exact, rounded = (str(rng.choice(names)) for names in (UNARY, BINARY, EXACT, ROUNDED))
    arg = str(rng.choice(["argmax", "argmin", "nanargmax", "nanargmin"]))
    q = [30, 99.5, [0, 12.5, 100], np.float64(50)][rng.integers(4)]
    quantile = str(rng.choice(["percentile", "nanpercentile"]))
    method = str(rng.choice(["linear", "linear", "lower", "higher", "nearest", "midpoint"]))
    mode = str(rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"]))
    edge = str(rng.choice(["reflect", "nearest", "wrap", "mirror", "constant"]))
    key, new = (_index(rng, shape), _shape(rng, shape)) if ndim else ((None,), (1, 1))
    dtype, width = str(rng.choice(["float32", "float64", "bool", "complex64"])), rng.integers(0, 6, (ndim, 2))
    letters = "abcdefgh"[:ndim]
    choices = {
        unary: lambda x, y: getattr(np, unary)(x),
        binary: lambda x, y: getattr(np, binary)(x, y),
        f"{binary} again": lambda x, y: getattr(np, binary)(y, x),
        f"{binary} {scalar!r}": lambda x, y: getattr(np, binary)(x, scalar),
        f"** {scalar!r}": lambda x, y: x**scalar,
        "where": lambda x, y: np.where(x > y, x, scalar),
        "clip": lambda x, y: np.clip(x, y, 50),
        f"astype {dtype}": lambda x, y: x.astype(dtype),
        f"[{key}]": lambda x, y: x[key],
        f"transpose {order}": lambda x, y: x.transpose(order),
        f"reshape {new}": lambda x, y: x.reshape(new),
        f"broadcast {n}": lambda x, y: np.broadcast_to(x, (n, *shape)),
        f"concatenate {axis}": lambda x, y: np.concatenate([x, y, x], axis),
        f"stack {axis}": lambda x, y: np.stack([x, y], axis),
        f"pad {width.tolist()} {mode}": lambda x, y: np.pad(x, width, mode),
        f"roll {n} {axes}": lambda x, y: np.roll(x, 3 * n, axes),
        f"diff {n} {axis}": lambda x, y: np.diff(x, n, axis),
        f"gradient {axis} {n}": lambda x, y: np.gradient(x, 0.7, axis=axis, edge_order=1 + n % 2),
        f"windows {n} {axis}": lambda x, y: sliding_window_view(x, n, axis),
        f"{exact} {axes} {keep}": lambda x, y: getattr(np, exact)(x, axis=axes, keepdims=keep),
        f"minus {exact} {axes}": lambda x, y: x - getattr(np, exact)(x, axis=axes, keepdims=True),
        f"{arg} {axis} {keep}": lambda x, y: getattr(np, arg)(x, axis=axis if keep and ndim else None),
        f"{quantile} {q} {axes} {method}": lambda x, y: getattr(np, quantile)(x, q, axes, method=method),
        f"histogram {n}": lambda x, y: np.histogram(x, 7, (-20, 40) if keep else None)[n % 2],
        f"map_blocks {n} {edge}": lambda x, y: _mapped(x, y, n, edge),
    }
    sums = {
        f"{rounded} {axes} {keep}": lambda x, y: getattr(np, rounded)(x, axis=axes, keepdims=keep),
        f"minus {rounded} {axes}": lambda x, y: x - getattr(np, rounded)(x, axis=axes, keepdims=True),
        f"cumsum {axis} {keep}": lambda x, y: (np.cumsum if n % 2 else np.nancumsum)(
            x, axis if keep and ndim else None
        ),
        f"einsum {axis}": lambda x, y: np.einsum(f"{letters},{letters}->{letters[:axis][::-1]}", x, y),
        "dot": lambda x, y: np.dot(x, y.T),
    }
    text = str(rng.choice([*choices, *sums]))
    return Step(text, (choices | sums)[text], (i, j), text in choices)


def random_steps(rng, inputs, count):
    """Steps that NumPy can do on these arrays."""
    values, steps = list(inputs), []
    while len(steps) < count:
        step = random_step(rng, values)
        operands = [values[number] for number in step.operands]
        if any(each.dtype.kind == "c" for each in operands) and step.text.split()[0] not in ("abs", "add", "where"):
            continue
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                result = np.asarray(step.function(*operands))
        except (TypeError, ValueError, IndexError, OverflowError):
            continue
        if 0 < result.size <= 30_000 and result.ndim <= 5 and result.dtype != np.float16:
            values.append(result)
            steps.append(step._replace(is_exact=step.is_exact or result.dtype.kind not in "fc"))
            if not steps[-1].is_exact:
                break
    return steps


def evaluated(steps, inputs):
    values = list(inputs)
    for step in steps:
        found = step.function(*(values[number] for number in step.operands))
        values.append(found if isinstance(found, af.Lazy) else np.asarray(found))
    return values[-1]


def assert_matches(found, expected, steps):
    story = "; ".join(f"{step.text} of {step.operands}" for step in steps)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), story
    if steps[-1].is_exact:
        np.testing.assert_array_equal(found, expected, story)
    else:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=100)
        tolerance = 1000 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, tolerance, tolerance * scale, err_msg=story)
