"""A Lazy behaves as a NumPy array does, or says why it cannot."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
from skimage.filters import threshold_otsu

import arrayflow as af
from arrayflow.api.functions import FUNCTIONS
from tests.support import FLOATS, INTEGERS, counting, noise, stored

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
UFUNCS = sorted({each.__name__ for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature})


def same_bits(found, expected):
    expected = np.asarray(expected)
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64"])
def test_every_ufunc_equals_numpy_to_the_bit(dtype):
    data, checked = [np.abs(noise((9, 33), dtype, seed)) % 50 for seed in (0, 1)], 0
    for ufunc in [*(getattr(np, name) for name in UFUNCS), scipy.special.erf]:
        try:
            expected = ufunc(*data[: ufunc.nin])
        except TypeError:
            with pytest.raises(TypeError):
                ufunc(*map(af.lazy, data[: ufunc.nin]))
            continue
        found, checked = ufunc(*map(af.lazy, data[: ufunc.nin])), checked + 1
        for ours, theirs in zip(*((each if ufunc.nout > 1 else [each]) for each in (found, expected)), strict=True):
            same_bits(ours.read(), theirs)
    assert checked > 70


def test_large_blocks_are_computed_in_pieces_in_any_order_in_memory():
    data, row = noise((3, 500, 400), "float32"), noise((400,), "float64")

    def chain(x):
        y = np.exp(x / 100)
        return np.where(y > 1, np.clip(y * row, y, 3), y - np.round(y, 1)) + y

    same_bits(chain(af.lazy(stored(data, (3, 250, 200)))).read(), chain(data))
    same_bits(chain(af.lazy(stored(data.T, -1, format="n5")).T).read(), chain(data))


CALLS = {
    "moveaxis": lambda x: np.moveaxis(x, 0, -1),
    "squeeze": lambda x: np.squeeze(np.expand_dims(x, (0, 2))),
    "flip": lambda x: np.flip(x, (0, 2)),
    "take": lambda x: np.take(x, [3, 3, 0], 1),
    "like": lambda x: np.full_like(x, 3, float) + np.zeros_like(x) - np.ones_like(x),
    "isin": lambda x: np.isin(x, [3, 50]),
    "isclose": lambda x: np.isclose(x, 5.0, atol=1),
    "nan_to_num": lambda x: np.nan_to_num(x / (x % 2), posinf=-1),
    "complex": lambda x: np.angle(x + 1j) + (x * 1j).imag.real,
    "broadcast_arrays": lambda x: np.broadcast_arrays(x[0], x)[0],
    "diff": lambda x: np.diff(x**2, 2, 0, prepend=0),
    "gradient": lambda x: np.stack(np.gradient(x**2, 2, 3, 0.5)),
    "gradient by coordinates": lambda x: np.gradient(x**2, np.arange(x.shape[1]) ** 2, axis=1, edge_order=2),
    "average": lambda x: np.average(x, 1, np.arange(4)),
    "cumprod": lambda x: np.cumprod(x % 3 + 1, 2),
    "prod": lambda x: np.nanprod(x % 3 + 1.0, 0),
    "methods of ufuncs": lambda x: (
        np.maximum.reduce(x) + np.add.accumulate(x, 1)[0] + np.add.outer(x[0, :, 0], x[0, 0])
    ),
    "matmul": lambda x: x @ x[0].T,
    "tensordot": lambda x: np.tensordot(x, x, ([0, 2], [0, 2])),
    "einsum": lambda x: np.einsum("...j,...j", x, x[0]),
    "quantile": lambda x: np.quantile(x, [0.3, 1], (0, 2), keepdims=True),
    "density": lambda x: np.histogram(x, [0, 7, 30, 61], weights=x / 2, density=True)[0],
    "empty": lambda x: x[:0].sum(0) + np.concatenate([x[:0], x])[0],
    "a mask in memory": lambda x: x[:, counting(4, 5) % 3 == 0],
    "in place": lambda x: np.add(x + 0, 2, out=x + 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_functions_equal_numpy(name):
    data = counting(3, 4, 5)
    np.testing.assert_allclose(CALLS[name](af.lazy(stored(data, 2))).read(), CALLS[name](data), 1e-14, strict=True)


@pytest.mark.parametrize("dtype", [*INTEGERS[1:], *FLOATS])
def test_percentiles_of_more_than_fits_are_exact(dtype):
    data = noise((2, 1500, 400), dtype)
    data[0, :5, 0] = np.array([np.inf, -np.inf, -0.0, 0.0, np.nan] if dtype in FLOATS else [0] * 5, dtype)
    x, memory = af.lazy(stored(data, (1, 500, 200), compression=None)), "4MiB" if data.itemsize < 8 else "512MiB"
    plan = af.plan.store(
        {"all.zarr": np.nanpercentile(x, [0.1, 50, 99.9]), "each.zarr": np.median(x, (1, 2))},
        memory=memory,
        durable=False,
    )
    assert "partial" in plan.explain()
    plan.run()
    np.testing.assert_array_equal(af.open("all.zarr").read(), np.nanpercentile(data, [0.1, 50, 99.9]), strict=True)
    np.testing.assert_array_equal(af.open("each.zarr").read(), np.median(data, (1, 2)), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint64", "float32", "float64"])
def test_otsu_equals_scikit_image(dtype):
    rng = np.random.default_rng(1)
    data = np.concatenate([rng.normal(50, 9, 3000), rng.normal(140, 20, 1000)]).clip(0, 255)
    data = (data - 100 * (dtype[0] == "i")).astype(dtype).reshape(40, 100)
    af.plan.copy(af.otsu(stored(data, 16)), "out.zarr").run()
    found = af.open("out.zarr").read()
    assert (found, found.dtype) == (threshold_otsu(data.astype("int64") if dtype == "uint64" else data), data.dtype)
    assert af.otsu(np.full(5, 7, dtype)).item() == 7


def test_otsu_leaves_out_nan_and_takes_any_range_of_integers():
    assert 2 <= af.otsu(np.array([1, 2, np.nan, 8, 9])).item() < 8
    assert -(2**62) + 5 <= af.otsu(np.array([-(2**62), -(2**62) + 5, 2**62])).item() < 2**62


def test_coordinates_and_kind_are_kept():
    placed = {"dims": "zyx", "origin": (10, 20, 30), "voxel_size": (4, 2, 2), "units": "nanometer"}
    array = stored(counting(4, 6, 8), 2, kind="labels", **placed)
    x = af.lazy(array)

    def facts(each):
        return each.dims, each.origin, each.voxel_size, each.units, each.translation

    for key in (np.s_[1:, ::2, 3], np.s_[[0, 2]]):
        assert facts((np.ones(8) + x)[key]) == facts(array[key])
    flipped = x[..., ::-1]  # Its first element is the array's last, at 37 * 2 nanometres.
    assert (flipped.origin, flipped.voxel_size, flipped.translation) == ((10, 20, 0), (4, 2, -2), (0, 0, 74))
    assert facts(x.max("y").T) == facts(array[:, 0].T)
    assert facts(np.pad(x, 2)[2:-2, 2:-2, 2:-2]) == facts(np.roll(x, 1, "x")) == facts(array)
    assert (x.reshape(4, 2, 3, 8).dims, np.stack([x, x], -1).dims) == (("z", None, None, "x"), ("z", "y", "x", None))
    assert [each.kind for each in (x * (x > 3), x.max(0), x / 2, x.sum(0))] == ["labels", "labels", "image", "image"]


def test_an_array_stays_eager():
    array = stored(counting(3))
    assert type(np.add(array, 1)) is np.ndarray
    assert type(array + af.lazy(array)) is type(np.ones(3) * af.lazy(array)) is af.Lazy


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: np.sort(x), "np.sort is not supported"),
        (lambda x: np.fft.fft(x), "np.fft.fft is not supported"),
        (lambda x: np.linalg.matmul(x, x), "np.linalg.matmul is not supported"),
        (lambda x: np.add.reduceat(x, [0]), "np.add.reduceat is not supported"),
        (lambda x: np.frompyfunc(abs, 1, 1)(x), "map_blocks"),
        (lambda x: x.sum(where=x > 0), "np.sum on a Lazy does not take.*where"),
        (lambda x: np.add(x, 1, where=False), "where="),
        (lambda x: np.where(x), "two choices"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: x.__setitem__(0, 1), "np.where"),
        (lambda x: np.pad(x, 1, "median"), "no mode='median'"),
        (lambda x: np.percentile(x, 5, method="hazen"), "no method='hazen'"),
        (lambda x: np.histogram(x, "auto"), "bins='auto'"),
        (lambda x: x + np.ones(5), r"\(4, 4\) and \(5,\) do not broadcast"),
        (lambda x: x + x.T, r"names disagree.*transpose"),
        (lambda x: x - x.mean("x"), "names disagree"),
        (lambda x: np.concatenate([x, x.T]), "names disagree"),
        (lambda x: x.reshape(3, -1), "cannot be reshaped"),
        (lambda x: x @ np.ones(3), "do not fit a matrix product"),
        (lambda x: x.mean("z"), "names the axis 'z'"),
        (lambda x: x.map_blocks(abs, hallo=1), "did you mean 'halo'"),
    ],
)
def test_a_mistake_is_refused_when_it_is_written(mistake, message):
    with pytest.raises(af.PlanError, match=message):
        mistake(af.lazy(stored(counting(4, 4), 2, dims="yx")))


def test_what_cannot_fit_is_refused_when_the_plan_is_built():
    x = af.lazy(af.create("big.zarr", (4096,) * 3, dtype="float32", chunks=64))
    for expression in (x.map_blocks(abs, halo=400) + 1, x - x.map_blocks(np.sum, drop_axes=(0, 1, 2))):
        for builder in (af.plan.copy, af.plan.pyramid, af.plan.segment):
            with pytest.raises(af.PlanError, match=r"a task needs .* pass memory="):
                builder(expression, "out.zarr")


def test_nothing_large_is_loaded_in_silence():
    x = af.lazy(af.create("big.zarr", (4096,) * 3, dtype="uint8", chunks=64))
    with pytest.raises(af.UnsupportedFunctionError, match="64 GiB of a Lazy"):
        scipy.ndimage.gaussian_filter(x, 1)
    with pytest.raises(ValueError, match="not one value"):
        bool(x > 0)
    top = x.max()
    with pytest.raises(af.PlanError, match="holds a Lazy that needs a pass of its own"):
        x.map_blocks(lambda block: block / top.read())


def test_every_function_in_the_table_is_numpys():
    assert {name for name in FUNCTIONS if not hasattr(np, name)} == {"sliding_window_view"}
