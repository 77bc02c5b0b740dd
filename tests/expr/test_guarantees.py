"""What holds for any plan holds for expressions: reruns, regions, masks, sparse arrays, budgets and engines."""

import pickle
import re
import shutil
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage as ndi

import arrayflow as af
from arrayflow.expr.volume import Computed
from tests.support import counting, noise, stored

CALLS = []


def noted(block):
    """A mock would be fingerprinted with its calls, so this has a version= wherever it is used."""
    CALLS.append(block.shape)
    return block


@pytest.fixture(autouse=True)
def _no_calls():
    CALLS.clear()


@pytest.fixture
def raw():
    return stored(noise((32, 48, 48), "uint16") // 16, 16, "raw.zarr", dims="zyx", compression=None)


def chunk_files(folder):
    return [path for path in Path(folder, "c").rglob("*") if path.is_file()]


def scratch_of(folder):
    return sorted(path.name.partition("-")[0] for path in Path(folder).glob("**/_arrayflow/scratch/*/*"))


def normalised(x):
    low, high = np.percentile(x, [1, 99])
    return (np.clip((x - low) / (high - low), 0, 1) * 255).astype("uint8")


def test_a_chain_reads_once_and_stores_nothing_between(raw):
    flat = stored(1 + noise((48, 48), "uint8") / np.float32(255), 16, dims="yx", compression=None)
    even = (af.lazy(raw) - 100.0) / flat
    report = af.plan.copy(np.clip(even + even * even, 0, 60000).astype("uint16"), "out.zarr", block=(32, 16, 16)).run()
    expected = (raw.read() - 100.0) / flat.read()
    np.testing.assert_array_equal(af.open("out.zarr"), np.clip(expected + expected**2, 0, 60000).astype("uint16"))
    assert (report.bytes_read, scratch_of("out.zarr")) == (raw.nbytes + flat.nbytes, [])


def test_a_shared_node_is_computed_once_in_a_task(raw):
    x = af.lazy(raw).map_blocks(noted, version=1).astype("int64")
    for _ in range(12):
        x = x + x[:, ::-1][:, ::-1]
    report = af.plan.copy(x + np.roll(x, 0, 0), "out.zarr", block=16).run()
    np.testing.assert_array_equal(af.open("out.zarr"), raw.read().astype("int64") * 2**13)
    assert (len(CALLS), report.bytes_read) == (report.tasks_run, raw.nbytes)


@pytest.mark.parametrize(
    "step", [lambda x: (x + 3 - 1 - 1) * -1 * -1 // 1, lambda x: np.concatenate([x[1:], x[:1]]).T.T + 1]
)
def test_thousands_of_nodes(step):
    data = counting(6, 4)
    x, rounds = af.lazy(stored(data, 3)), 300
    for _ in range(rounds):
        x, data = step(x), step(data)
    plan = pickle.loads(pickle.dumps(af.plan.copy(pickle.loads(pickle.dumps(x.max(0) + x)), "out.zarr", block=6)))
    plan.run()
    np.testing.assert_array_equal(af.open("out.zarr"), data.max(0) + data)


def test_store_reads_once_and_keeps_receipts_for_each_output(raw):
    x, data = af.lazy(raw), raw.read()
    outputs = {"mean.zarr": x.mean(0), "max.zarr": x.max("y"), "twice.zarr": x * 2, "total.zarr": x.sum()}
    plan = af.plan.store(outputs)
    assert raw.nbytes <= plan.run().bytes_read < 1.2 * raw.nbytes
    expected = {"mean.zarr": data.mean(0), "max.zarr": data.max(1), "twice.zarr": data * 2, "total.zarr": data.sum()}
    for url, values in expected.items():
        np.testing.assert_array_equal(af.open(url).read(), values, strict=True)
        assert af.runs(url)[-1].state == "done"
    assert (plan.run().tasks_run, plan.verify().ok, set(plan.status().steps)) == (
        0,
        True,
        {af.open(u).url for u in outputs},
    )

    shutil.rmtree("twice.zarr")
    assert plan.run().tasks_run == af.plan.copy(x * 2, "twice.zarr").status().done


def test_store_of_outputs_of_one_shape_needs_no_scratch(raw):
    x = af.lazy(raw).map_blocks(noted, version=1)
    report = af.plan.store({"mean.zarr": x.mean(0), "max.zarr": x.max(0)}).run()
    assert (report.bytes_read, scratch_of("."), sum(map(np.prod, CALLS))) == (raw.nbytes, [], raw.size)


def test_a_reduction_that_two_builders_share_runs_once(raw):
    top = af.lazy(raw).map_blocks(noted, version=3).max()
    plan = af.plan.together(af.plan.copy(af.lazy(raw) / top, "a.zarr"), af.plan.segment(af.lazy(raw) == top, "b.zarr"))
    plan.run()
    assert sum(map(np.prod, CALLS)) == raw.size
    assert (scratch_of("a.zarr"), "max" in scratch_of("b.zarr")) == (["max", "partial_max"], False)
    np.testing.assert_array_equal(af.open("b.zarr"), ndi.label(raw.read() == raw.read().max())[0])
    assert plan.run().tasks_run == 0


def test_persist_spares_a_second_computation(raw):
    x = af.lazy(raw).map_blocks(noted, version=1).persist()
    af.plan.copy(x / x.max(), "out.zarr").run()
    np.testing.assert_array_equal(af.open("out.zarr"), raw.read() / raw.read().max())
    assert sum(map(np.prod, CALLS)) == raw.size


def test_an_edit_redoes_only_what_it_reaches(raw):
    raw[0, 0, 0] = 5000
    plan = af.plan.copy(af.lazy(raw) / af.lazy(raw).max(), "out.zarr", block=16)
    first = plan.run()
    raw[20, 20, 20] = 7  # The maximum stays, so only this block and its partial maximum run again.
    assert (plan.status().stale, plan.run().tasks_run) == (2, 2)
    raw[20, 20, 20] = 6000
    assert plan.run().tasks_run == 18 + 2 < first.tasks_run
    np.testing.assert_array_equal(af.open("out.zarr"), raw.read() / np.uint16(6000))


def test_a_changed_constant_or_function_is_noticed(raw):
    def plan(scale, function):
        return af.plan.copy(af.lazy(raw).map_blocks(function) * scale, "out.zarr")

    count = plan(2, lambda block: block + 1).run().tasks_run
    assert plan(2, lambda block: block + 1).run().tasks_run == 0
    assert plan(3, lambda block: block + 1).run().tasks_run == count
    assert plan(3, lambda block: block + 2).run().tasks_run == count
    np.testing.assert_array_equal(af.open("out.zarr"), (raw.read() + 2) * 3)


def test_a_function_is_run_as_it_is_when_the_plan_runs(raw):
    settings = {"gain": 2}
    plan = af.plan.pyramid(af.lazy(raw).map_blocks(lambda block: block * settings["gain"]), "out.zarr", levels=2)
    plan.run()
    settings["gain"] = 3
    assert plan.run().tasks_run
    np.testing.assert_array_equal(af.open("out.zarr"), raw.read() * 3)


def test_captured_arrays_and_files_are_tracked(raw):
    offset = stored(np.array([1], "uint16"))
    Path("gain.txt").write_text("2")
    doubled = af.lazy(offset) * 2

    def function(block, state):
        return block * state + doubled.read()

    x = af.lazy(raw).map_blocks(function, setup=lambda: int(Path("gain.txt").read_text()), depends_on="gain.txt")
    plan = af.plan.downsample(x, "out.zarr", method="max")
    assert (plan.run().tasks_run > 0, plan.run().tasks_run) == (True, 0)
    for gain, added in ((2, 4), (3, 4)):
        offset[0] = added // 2
        Path("gain.txt").write_text(str(gain)) if gain == 3 else None
        plan.run()
        np.testing.assert_array_equal(af.open("out.zarr"), raw.downsampled(2, "max").read() * gain + added)
        assert x[0, 0, 0].item() == raw[0, 0, 0].read() * gain + added


@pytest.mark.parametrize("builder", ["copy", "pyramid"])
def test_a_grown_source_redoes_its_new_end_and_the_old_edge(builder):
    data = noise((64, 8), "float32")
    source = stored(data[:48], (4, 8), "raw.zarr")

    def plan():
        smooth = af.plan.gaussian(af.lazy("raw.zarr") * 2, sigma=(0.5, 0))
        return getattr(af.plan, builder)(
            smooth, "out.zarr", block=(4, 8), **{"levels": 1} if builder == "pyramid" else {}
        )

    plan().run()
    source.resize((64, 8))[48:] = data[48:]
    assert plan().run().tasks_run == 4 + 1
    np.testing.assert_array_equal(af.open("out.zarr"), ndi.gaussian_filter(data * 2, (0.5, 0)))


def test_moved_inputs_and_outputs_stay_done(raw):
    af.plan.copy(normalised(af.lazy("raw.zarr")), "out.zarr").run()
    shutil.copytree("raw.zarr", "elsewhere/raw.zarr")
    shutil.copytree("out.zarr", "elsewhere/out.zarr")
    assert af.plan.copy(normalised(af.lazy("elsewhere/raw.zarr")), "elsewhere/out.zarr").run().tasks_run == 0


def test_two_statistics_that_differ_only_in_their_input_are_not_confused():
    a, b = (af.lazy(stored(counting(40) * n, 4)) for n in (1, 3))
    for first, second, expected in ((a, b, 1 / 3), (b, a, 3)):
        af.plan.copy(a * 0 + first.max() / second.max(), "out.zarr").run()
        np.testing.assert_allclose(af.open("out.zarr"), expected)


def test_scratch_of_an_earlier_expression_goes_and_clean_loses_no_output(raw):
    x = af.lazy(raw)
    af.plan.copy(x - x.min(), "out.zarr").run()
    plan = af.plan.copy(x - x.max(), "out.zarr")
    plan.run()
    assert scratch_of("out.zarr") == ["max", "partial_max"]
    assert plan.clean().scratch > 0
    assert (scratch_of("out.zarr"), plan.run().tasks_run < plan.task_count) == ([], True)
    plan = af.plan.copy(x - x.max(), "other.zarr", scratch="work")
    plan.run()
    assert (scratch_of("other.zarr"), len(list(Path("work").glob("*/*/zarr.json")))) == ([], 2)


def test_overwrite_replaces_the_target_and_not_the_statistics_inside_it(raw):
    stored(counting(3), url="out.zarr")
    af.plan.pyramid(normalised(af.lazy(raw)), "out.zarr", overwrite=True).run()
    np.testing.assert_array_equal(af.open("out.zarr"), normalised(raw.read()))


def test_a_failure_in_a_statistic_is_recorded_at_the_target(raw):
    def broken(block):
        raise ValueError("no")

    with pytest.raises(af.TaskError, match="no"):
        af.plan.copy(af.lazy(raw) / af.lazy(raw).map_blocks(broken).max(), "out.zarr").run()
    assert af.runs("out.zarr")[-1].state == "failed"


def test_a_region_computes_only_what_it_needs(raw):
    x = af.lazy(raw)
    report = af.plan.copy((x - x.mean(0)) * 2, "out.zarr", region={"y": "0:16", "x": "0:16"}).run()
    expected = (raw.read() - raw.read().mean(0)) * 2
    np.testing.assert_array_equal(af.open("out.zarr")[:, :16, :16], expected[:, :16, :16])
    assert (len(chunk_files("out.zarr")), report.bytes_read) == (2, raw.nbytes // 9)


@pytest.mark.parametrize("builder", ["copy", "pyramid"])
@pytest.mark.parametrize("region", [None, "0:4", "0:50", "130:180"])
def test_a_region_of_a_running_sum_gets_the_totals_before_it(builder, region):
    data = counting(200, 2)
    plan = getattr(af.plan, builder)(af.lazy(stored(data, 2)).cumsum(0), "out.zarr", region=region, durable=False)
    assert "starts from these totals" in plan.explain()
    plan.run()
    part = slice(*map(int, region.split(":"))) if region else ...
    np.testing.assert_array_equal(plan.output[part], data.cumsum(0)[part])


@pytest.mark.parametrize("builder", ["copy", "gaussian", "downsample"])
def test_a_lazy_mask_spares_the_blocks_that_it_drops(raw, builder):
    keywords = {"copy": {}, "gaussian": {"sigma": 0}, "downsample": {"factors": 1}}[builder]
    mask = af.lazy(counting(4, 6, 6)) == 1
    x = af.lazy(raw).map_blocks(noted, version=1) - np.float32(100)
    getattr(af.plan, builder)(x, "out.zarr", mask=mask, block=16, **keywords).run()
    expected = np.zeros(raw.shape, "float32")
    expected[:8, :8, :8] = raw[:8, :8, :8].read() - np.float32(100)
    np.testing.assert_array_equal(af.open("out.zarr"), expected)
    assert CALLS == [(16, 16, 16)]


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x * 2 + 1,
        lambda x: x / x.max(),
        lambda x: np.roll(x, 16, 0).T,
        lambda x: x.max(0),
        lambda x: x > x.mean(),
    ],
)
def test_absent_chunks_stay_absent(expression):
    source, data = af.create("raw.zarr", (64, 64, 64), dtype="uint8", chunks=16), np.zeros((64, 64, 64), "uint8")
    source[:16, :16, :16] = data[:16, :16, :16] = noise((16, 16, 16))
    plan = af.plan.copy(expression(af.lazy(source)), "out.zarr")
    plan.run()
    assert len(chunk_files("out.zarr")) == 1
    source[-1, -1, -1] = data[-1, -1, -1] = 9
    plan.run()
    np.testing.assert_array_equal(af.open("out.zarr"), expression(data))


def test_a_pyramid_of_a_sparse_expression_with_a_statistic_computes_only_what_is_stored():
    source = af.create("raw.zarr", (512, 512), dtype="uint8", chunks=32)
    source[:2, :2] = 8
    with mock.patch.object(Computed, "load", autospec=True, side_effect=Computed.load) as load:
        af.plan.pyramid(af.lazy(source) / af.lazy(source).max(), "out.zarr", levels=2).run()
    assert (load.call_count, af.open("out.zarr", level=1).read().sum()) == (1, 1)


def test_a_function_sees_absent_blocks_once():
    source = af.create("raw.zarr", (64, 64), dtype="uint8", chunks=4)
    source[:4, :4] = 1
    af.plan.copy((af.lazy(source) * 3).map_blocks(noted, version=1), "out.zarr", block=4).run(workers=1)
    assert (len(CALLS), len(chunk_files("out.zarr"))) == (2, 1)


HUNGRY = {
    "chain": lambda x: np.sqrt(np.abs(x - 100.0)) * x + np.sin(x),
    "smooth": lambda x: x - af.plan.gaussian(x * 1.0, sigma=1).output,
    "percentile": lambda x: x / np.percentile(x, 90),
    "median": lambda x: np.median(x, axis=0),
    "std": lambda x: x.std((0, 2)),
    "cumsum": lambda x: x.cumsum(0),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 5, 0).mean(-1),
    "product": lambda x: np.einsum("zyx,zwx->yw", x, x),
}


@pytest.mark.parametrize("name", HUNGRY)
def test_tasks_keep_to_their_budget_and_to_what_explain_says(name):
    data = np.random.default_rng(0).integers(0, 4000, (256, 128, 128)).astype("float32")
    source = stored(data, (4, 128, 128) if name == "median" else 32, compression=None)
    plan = af.plan.copy(HUNGRY[name](af.lazy(source)), "out.zarr", memory="12MiB", durable=False)
    (
        HUNGRY[name](af.lazy(data[:8, :8, :8])).read(),
        np.percentile(af.lazy(data[:64]), 1).read(2**22),
    )  # loads the kernels
    units = {"B": 1, "KiB": 2**10, "MiB": 2**20}
    stated = max(float(n) * units[unit] for n, unit in re.findall(r"([\d.]+) (\w*B)$", plan.explain(), re.M))
    tracemalloc.start()
    try:
        plan.run(workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert stated <= 12 * 2**20
    assert peak <= 12 * 2**20
    expected = data - ndi.gaussian_filter(data, 1) if name == "smooth" else HUNGRY[name](data)
    np.testing.assert_allclose(plan.output.read(), expected, rtol=1e-4)


@pytest.mark.parametrize("builder", ["copy", "pyramid", "segment"])
def test_explain_gives_the_true_reads_of_a_halo(raw, builder):
    x = af.lazy(raw)
    plan = getattr(af.plan, builder)(x > af.plan.gaussian(x, sigma=2).output, "out.zarr")
    first = re.search(r"^    (?:compute|level\S*|label) +\d+ +[\dx ]+? +([\d.]+) (KiB|MiB)", plan.explain(), re.M)
    stated = float(first[1]) * {"KiB": 2**10, "MiB": 2**20}[first[2]]
    assert plan.run().bytes_read == pytest.approx(stated, rel=0.1)


def test_explain_shows_what_is_fused_and_why_a_barrier_is_there(raw):
    text = af.plan.copy(np.sqrt(af.lazy(raw)) / af.lazy(raw).mean(), "out.zarr").explain()
    assert "barrier because the mean is over more than one block" in text
    assert "barrier because many blocks use each of its values" in text
    assert "fused sqrt, divide" in text


def test_an_expression_on_a_petabyte_plans_without_listing_its_blocks():
    h01 = af.create("h01.zarr", (5293, 712_800, 1_031_784), dtype="uint8", chunks=(32, 128, 128), dims="zyx")
    x = af.lazy(h01)
    plan = af.plan.pyramid(normalised(x - af.plan.gaussian(x, sigma=1).output), "out.zarr")
    assert "partial" in plan.explain()
    assert plan.task_count > 10**8
    assert "partial_std" in af.plan.store({"a.zarr": x.mean(0), "b.zarr": x.std(), "c.zarr": x.cumsum(2)}).explain()
    assert (x[2000, :3, :3] + 1).read().tolist() == [[1] * 3] * 3


def test_a_long_chain_of_halos_gets_barriers():
    big = af.create("big.zarr", (2048,) * 3, dtype="float32", chunks=64)
    step = big
    for _ in range(12):
        step = af.plan.gaussian(step, sigma=3)
    assert "for its halo" in af.plan.copy(step, "out.zarr").explain()


def test_all_engines_give_the_same_bits(engine):
    data = noise((24, 20), "float32")
    x = af.lazy(stored(data, 4))

    def plan(folder):
        centred = af.plan.gaussian(x, sigma=1).output - x.mean()
        return af.plan.store({f"{folder}/a.zarr": centred / x.std(), f"{folder}/b.zarr": centred.sum(0)})

    plan("here").run(workers=1)
    plan("there").run(**engine)
    for name in ("a.zarr", "b.zarr"):
        np.testing.assert_array_equal(af.open(f"there/{name}"), af.open(f"here/{name}"))
    expected = (ndi.gaussian_filter(data, 1) - data.mean()) / data.std()
    np.testing.assert_allclose(af.open("there/a.zarr"), expected, atol=1e-5)
    assert plan("there").run().tasks_run == 0


@pytest.mark.on("gcs")
def test_statistics_lie_inside_a_target_in_a_bucket(place, raw):
    plan = af.plan.copy(normalised(af.lazy(raw)), f"{place.url}/out.zarr")
    plan.run()
    np.testing.assert_array_equal(plan.output, normalised(raw.read()))
    assert plan.run().tasks_run == 0


@pytest.mark.parametrize("builder", [af.plan.copy, af.plan.pyramid])
def test_an_edited_expression_replaces_its_own_output(raw, builder):
    x, values = af.lazy(raw), raw.read()
    builder(x - 100.0, "out.zarr").run()
    for edited in (lambda a: a - 110.0, lambda a: a // 2, lambda a: a[::-1] // 2):
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            builder(edited(x), "out.zarr").run()
        np.testing.assert_array_equal(af.open("out.zarr").read(), edited(values), strict=True)
    with pytest.warns(UserWarning, match="another dtype, so it is written again"):
        builder(x / 2, "out.zarr")
    with pytest.raises(af.ExistsError, match="dtype"):
        builder(af.lazy(stored(values, 16, "other.zarr", dims="zyx", compression=None)) / 2, "out.zarr")


def test_an_edited_expression_with_a_region_keeps_the_rest_of_its_output(raw):
    x, expected = af.lazy(raw), raw.read() - 100.0
    af.plan.copy(x - 100.0, "out.zarr").run()
    af.plan.copy(x - 110.0, "out.zarr", region=np.s_[:16]).run()
    expected[:16] -= 10
    with pytest.raises(af.ExistsError, match="dtype"):
        af.plan.copy(x // 2, "out.zarr", region=np.s_[:16])
    np.testing.assert_array_equal(af.open("out.zarr").read(), expected)


def test_what_a_mask_or_a_region_leaves_out_of_a_netcdf_variable_is_missing():
    xr = pytest.importorskip("xarray")
    packing = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 280, "_FillValue": -32768}
    xr.Dataset({"t": (("y", "x"), np.full((4, 4), 290.0))}).to_netcdf("c.nc", encoding={"t": packing})
    mask, celsius = np.eye(4, dtype=bool), af.lazy("c.nc/t") - 273
    af.plan.copy("c.nc/t", "plain.zarr", mask=mask).run()
    af.plan.pyramid("c.nc/t", "image.zarr", mask=mask, levels=2).run()
    af.plan.copy(celsius, "masked.zarr", mask=mask).run()
    af.plan.copy(celsius, "part.zarr", region=np.s_[:1]).run()
    for name, value in {"plain.zarr": 290, "image.zarr": 290, "masked.zarr": 17}.items():
        np.testing.assert_array_equal(af.lazy(name).read(), np.where(mask, value, np.nan))
    np.testing.assert_array_equal(af.lazy("part.zarr")[:, 0].read(), [17, np.nan, np.nan, np.nan])


def test_a_running_total_is_stored_beside_a_reduction(raw):
    x, values = af.lazy(raw), raw.read()
    af.plan.store({"running.zarr": x.cumsum(0), "total.zarr": x.sum()}).run()
    np.testing.assert_array_equal(af.open("running.zarr").read(), values.cumsum(0))
    assert af.open("total.zarr").read() == values.sum()


def test_a_flipped_array_is_downsampled_as_numpy_would_and_follows_its_source():
    source = stored(np.arange(12.0), 4, "line.zarr")
    for step in (-1, -3):
        halved = af.plan.downsample(af.lazy(source)[::step], factors=2).output
        np.testing.assert_array_equal(halved.read(), np.arange(12.0)[::step].reshape(-1, 2).mean(1))
    af.plan.copy(af.lazy(source)[::-1], "flipped.zarr").run()
    af.open("line.zarr", "r+").resize((14,))
    af.plan.copy(af.lazy("line.zarr")[::-1], "flipped.zarr").run()
    np.testing.assert_array_equal(af.open("flipped.zarr").read(), af.open("line.zarr").read()[::-1])


def test_parts_of_a_sum_do_not_overflow_where_numpy_does_not():
    a, b = np.repeat([300, -300], 4).astype("f2"), np.full(8, 300, "f2")
    af.plan.copy(np.einsum("i,i", af.lazy(stored(a, 4, "a.zarr")), b), "dot.zarr").run()
    assert af.open("dot.zarr").read() == np.einsum("i,i", a, b) == 0
    durations = np.arange(5).astype("m8[s]")
    np.testing.assert_array_equal(af.lazy(durations).cumsum().read(), durations.cumsum(), strict=True)
