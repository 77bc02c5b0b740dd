"""A Lazy is a source for every builder, any step may leave out its target, and job files have both."""

from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
from skimage.filters import threshold_otsu

import arrayflow as af
from tests.support import counting, noise, stored


@pytest.fixture
def image():
    smooth = ndi.gaussian_filter(noise((12, 20, 20), "float32"), 1.5)
    placed = {"dims": "zyx", "origin": (3, -4, 8), "voxel_size": (2, 0.5, 0.5), "units": "micrometer"}
    return stored(((smooth - smooth.min()) * 4).astype("uint16"), (6, 8, 8), "image.zarr", **placed)


def plus_one(block):
    return block + 1


def labelled(block):
    return ndi.label(block > 90)[0]


STEPS = {
    "copy": ({"dtype": "float32"}, True),
    "copy with a mask": ({"mask": counting(6, 10, 10) % 3}, True),
    "map_blocks": ({"halo": 1}, True),
    "map_blocks in given blocks": ({"block": (6, 8, 8)}, False),
    "gaussian": ({"sigma": 1, "dtype": "uint16"}, True),
    "median": ({"size": 3}, True),
    "morphology": ({"operation": "open"}, True),
    "distance": ({"max_distance": 2, "threshold": 80}, True),
    "relabel": ({"mapping": {90: 1}}, True),
    "downsample": ({"factors": 2}, True),
    "downsample to floats": ({"factors": (1, 3, 2), "dtype": "float32"}, True),
    "reduce": ({"dim": "z"}, False),
    "segment": ({"threshold": 90}, False),
    "watershed": ({}, False),
    "blend": ({"patch": 8}, False),
    "segment_with": ({"halo": 2}, False),
}


def build(name, source, target):
    builder, keywords = name.split()[0], STEPS[name][0]
    function = {"map_blocks": [plus_one], "blend": [plus_one], "segment_with": [labelled]}.get(builder, [])
    return getattr(af.plan, builder)(*function, source, *[target] if target else [], **keywords)


def facts(array):
    return array.dtype, array.dims, array.origin, array.voxel_size, array.units, array.translation, array.kind


@pytest.mark.parametrize("name", STEPS)
def test_a_step_gives_the_same_from_a_lazy_and_with_no_target(name, image):
    expected = build(name, image, "stored.zarr")
    expected.run()
    plan = af.plan.copy(build(name, (af.lazy(image) + 1) - 1, None), "out.zarr")
    assert ("barrier" not in plan.explain()) == STEPS[name][1]
    plan.run()
    np.testing.assert_array_equal(plan.output, expected.output)
    assert facts(plan.output) == facts(expected.output)
    assert plan.run().tasks_run == 0
    np.testing.assert_array_equal(build(name, image, None).output[1:3].read(), expected.output[1:3])


def test_tables_and_pyramids_take_lazies_and_steps_with_no_target(image):
    x = af.lazy(image)
    labels = af.plan.segment(x > af.otsu(x))
    table = af.plan.measure(labels, "objects.parquet", intensity=x * 0.5)
    af.plan.together(table, af.plan.pyramid(labels, "labels.ome.zarr", levels=2)).run()
    expected, count = ndi.label(image.read() > threshold_otsu(image.read()))
    np.testing.assert_array_equal(af.open("labels.ome.zarr"), expected)
    np.testing.assert_allclose(table.output["mean"], ndi.mean(image.read() * 0.5, expected, range(1, count + 1)))
    assert len(list(Path().glob("**/scratch/*/segment-*"))) == 1


def test_a_lazy_runs_the_plan_that_it_reads_first(image):
    smooth = af.plan.gaussian(image, "smooth.zarr", sigma=1)
    x = af.lazy(smooth) / af.lazy(smooth).max()
    with pytest.raises(af.NotFoundError, match="run the plan first"):
        x.read()
    af.plan.copy(x, "out.zarr").run()
    expected = ndi.gaussian_filter(image.read().astype("float32"), 1)
    np.testing.assert_array_equal(af.open("out.zarr"), expected / expected.max())


@pytest.mark.parametrize("use", [lambda plan: plan.run(), lambda plan: plan.status(), af.plan.together])
def test_a_plan_with_no_target_does_not_run(image, use):
    with pytest.raises(af.PlanError, match="gaussian has no target"):
        use(af.plan.gaussian(image, sigma=1))


def test_an_expression_cannot_overwrite_what_it_reads(image):
    x = af.lazy(image)
    for expression in (x + 1, np.broadcast_to(x.max(), x.shape)):
        with pytest.raises(af.PlanError, match=r"overlaps|writes"):
            af.plan.copy(expression, image)
        with pytest.raises(af.PlanError, match=r"overlaps|writes"):
            af.plan.copy(expression, "image.zarr", overwrite=True)
    with pytest.raises(af.PlanError, match="in place cannot read a statistic"):
        af.plan.map_blocks(plus_one, image, image, mask=x > x.mean())


def test_missing_values_stay_missing_through_fused_steps():
    data = counting(8, 8, dtype="int16")
    data[2:4, 2] = -9999
    dem = stored(data, 4, attrs={"missing_value": -9999, "scale_factor": 0.5})
    expected = np.where(data == -9999, np.nan, data * 0.5)
    np.testing.assert_array_equal(af.lazy(dem).read(), expected)
    np.testing.assert_array_equal(af.lazy(dem, decode=False).read(), data, strict=True)
    for source, url in ((af.lazy(dem) * 1, "a.zarr"), (af.plan.gaussian(dem, sigma=0), "b.zarr")):
        af.plan.downsample(source, url, factors=2).run()
        np.testing.assert_allclose(af.open(url), np.nanmean(expected.reshape(4, 2, 4, 2), (1, 3)))


def test_a_result_keeps_its_place_on_the_map():
    import rasterio

    profile = {"driver": "GTiff", "width": 8, "height": 6, "count": 1, "dtype": "int16", "crs": "EPSG:32633"}
    with rasterio.open("dem.tif", "w", transform=rasterio.Affine(30, 0, 500_000, 0, -30, 4_000_000), **profile) as file:
        file.write(counting(1, 6, 8, dtype="int16"))
    af.plan.copy(af.open("dem.tif")[2:, 1::2], "plain.zarr").run()
    af.plan.copy((af.lazy("dem.tif") * 2.5)[2:, 1::2], "scaled.zarr").run()
    plain, scaled = af.open("plain.zarr"), af.open("scaled.zarr")
    assert "32633" in str(dict(scaled.attrs))
    assert {name: plain.attrs[name] for name in scaled.attrs} == dict(scaled.attrs)
    assert (scaled.voxel_size, scaled.translation) == (plain.voxel_size, plain.translation)


def test_the_job_of_the_docs():
    data, flat = noise((2, 12, 16, 16), "uint16") // 64, 1 + counting(16, 16, dtype="float32") / 256
    af.plan.pyramid(stored(data, 8, dims="czyx"), "scan.ome.zarr", levels=2).run()
    np.save("flat.npy", flat)
    Path("job.yaml").write_text("""
steps:
  even:
    op: compute
    expression: "clip((raw - 100.0) / flat, 0, None)"
    inputs:
      raw: {path: scan.ome.zarr, level: 0, select: {c: 1, z: "2:10"}}
      flat: flat.npy
  smooth: {op: gaussian, source: "step:even", sigma: 1}
  cells: {op: segment, source: "step:smooth", threshold: otsu, target: cells.zarr}
  plane: {op: copy, source: {path: "step:smooth", select: {z: 3}}, target: plane.zarr}
""")
    af.plan.load("job.yaml").run()
    smooth = ndi.gaussian_filter(np.clip((data[1, 2:10] - 100.0) / flat, 0, None), 1)
    np.testing.assert_array_equal(af.open("cells.zarr"), ndi.label(smooth > threshold_otsu(smooth))[0])
    np.testing.assert_array_equal(af.open("plane.zarr"), smooth[3])
    assert (af.plan.load("job.yaml").run().tasks_run, list(af.plan.load("job.yaml").status().steps)) == (
        0,
        ["cells", "plane"],
    )


@pytest.mark.parametrize(
    "text",
    [
        "np.where((a > 3) & ~(a == 7), a ** 2, -b[0]) // 2",
        "(a - a.mean(axis=0)) / np.std(a, ddof=1) * np.pi",
        "np.concatenate([a[::2, None, ...], a[:1, None]], 0).reshape(-1, 2).T",
        "a.astype('float32') / 2 ** 0.5\n  + np.percentile(b, [10, 90])[1].astype(np.float32)",
        "np.einsum('ij,j->i', a, b) + a @ b",
    ],
)
def test_text_means_what_it_does_in_python(text):
    inputs = {"a": counting(3, 4), "b": counting(4, dtype="float32")}
    found = af.plan.compute(text.replace("np.", ""), inputs=inputs).output.read()
    np.testing.assert_allclose(found, eval(f"({text})", {"np": np}, inputs), strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').remove('a.zarr')", "cannot call"),
        ("open('x', 'w')", "cannot call 'open'"),
        ("np.save('x', a)", "cannot call 'save'"),
        ("a.read()", "cannot call 'read'"),
        ("a.__class__", "not allowed"),
        ("[x for x in a]", "not allowed"),
        ("(lambda: a)()", "not allowed"),
        ("f'{a}'", "not allowed"),
        ("a if a else a", "where"),
        ("a > 1 and a < 3", r"\(a\) & \(b\)"),
        ("1 < a < 3", "&"),
        ("a + 9 ** 9 ** 9", "too large"),
        ("a + [0] * 10 ** 10", "an operator takes"),
        ("a + pad([1], 10 ** 12)", "must be given an input"),
        ("sqrt(a, a)", "takes 1 arguments"),
        ("aa + 1", "did you mean 'a'"),
        ("1 + 2", "must give one array"),
        ("a +", "not valid"),
        ("-" * 200 + "a", "at most 100 deep"),
        ("(" * 3000 + "a" + ")" * 3000, "not valid|deep"),
        ("a" + " " * 10_000, "at most 10,000 characters"),
        ("a.sum(axis='w')", "names the axis 'w'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_text_can_do_nothing_else(text, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.compute(text, "out.zarr", inputs={"a": counting(3)})
    assert not list(Path().iterdir())
