import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import arrayflow as af
from arrayflow import compiled
from arrayflow.array.strips import assign
from arrayflow.stores import ABSENT, open_store
from arrayflow.stores.locks import KeyLock
from tests.support import fresh, python, stored

pytestmark = pytest.mark.usefixtures("compiled_loops")


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@given(
    st.sampled_from(["u1", "i2", "f8"]),
    st.sampled_from([None, "zstd", "gzip"]),
    st.sampled_from([{}, {"shards": (4, 6, 32)}, {"format": "zarr2"}]),
    st.tuples(st.integers(1, 7), st.integers(1, 9), st.integers(1, 90)),
    st.integers(0, 9),
)
def test_the_loops_store_the_same_bytes_as_python_and_zarr_reads_them(dtype, compression, layout, shape, start):
    rng = np.random.default_rng(start)
    data = (rng.integers(0, 100, shape) * (np.arange(shape[-1]) // 8 % 3 > 0)).astype(dtype)
    data[..., :start] = 0
    for url, loops in (("plain é", compiled.Loops()), ("quick é", compiled.loops)):
        shutil.rmtree(url, ignore_errors=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compiled, "loops", loops)
            array = af.create(
                url, shape, dtype=dtype, chunks=(2, 3, 8), compression=compression, durable=False, **layout
            )
            array[..., start:] = data[..., start:]
            assert_array_equal(array[::-1, 1:, start:].read(), data[::-1, 1:, start:])
    assert files("quick é") == files("plain é")
    assert_array_equal(zarr.open_array("quick é")[...], data)


@given(st.data(), st.sampled_from(["zarr3", "n5", "precomputed"]), st.booleans())
def test_strips_run_along_any_axis(drawn, format, uses_loops):
    chunks, counts = (2, 3, 4), drawn.draw(st.permutations([1, drawn.draw(st.integers(1, 3)), 40]))
    shape = [size * count - drawn.draw(st.integers(0, 1)) for size, count in zip(chunks, counts, strict=True)]
    data = np.random.default_rng(0).integers(1, 200, shape, "u1")
    np.moveaxis(data, counts.index(40), 0)[12:36] = 0
    key = tuple(
        drawn.draw(st.sampled_from([slice(None), slice(None), slice(1, None), slice(None, None, -1)])) for _ in shape
    )
    expected = np.zeros_like(data)
    expected[key] = data[key]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "loops", compiled.loops if uses_loops else compiled.Loops())
        options = {"compression": None if format == "precomputed" else "zstd", "dims": "xyz", "durable": False}
        array = af.create(url := fresh(""), shape, dtype="u1", chunks=chunks, format=format, **options)
        array[key] = data[key].reshape(array[key].shape)
        for order in "CF":
            assert_array_equal(array[key].read(order).reshape(data[key].shape), data[key])
    driver = "neuroglancer_precomputed" if format == "precomputed" else format
    found = ts.open({"driver": driver, "kvstore": f"file://{os.path.abspath(url)}"}).result().read().result()
    assert_array_equal(found.reshape(shape), expected)


def test_many_chunks_along_the_first_axis_are_decoded_together(monkeypatch):
    data = np.arange(1, 64 * 12 + 1, dtype="u2").reshape(64, 3, 4)
    array = stored(data, (1, 3, 4))
    array[0].read()  # This looks at the metadata.
    monkeypatch.delattr(os, "pread")
    assert_array_equal(array.read(), data)


def test_the_usual_case_leaves_nothing_to_python():
    store, stack = open_store("s", durable=False), np.arange(400, dtype="u2").reshape(4, 100)
    frames = compiled.loops.memory.compress(stack, [True, True, False, True], 1, True)
    out = np.zeros_like(stack)
    assert compiled.loops.memory.decompress(frames, out) == [True, True, False, True]
    assert_array_equal(out[[0, 1, 3]], stack[[0, 1, 3]])
    with pytest.MonkeyPatch.context() as patch:
        for call in ("write", "rename", "pread"):
            patch.delattr(os, call)
        versions = store.create((key, key.encode()) for key in "abcd")
        found = [(version, bytes(data)) for version, data in store.get_each("abcde", 1)]
    assert found == [*((store.head(key).version, key.encode()) for key in "abcd"), (ABSENT, b"")]
    assert store.versions("abcde") == {**versions, "e": ABSENT} == {key: store.head(key).version for key in "abcde"}


@pytest.mark.parametrize("shape", [(2048, 32), (3, 700, 96), (2, 5, 7, 1024), (2, 2, 3, 100, 64), (300, 300)])
def test_copying_equals_numpy(shape):
    values = np.random.default_rng(0).integers(0, 255, (*shape[:-1], shape[-1] + 5), "u1")[::-1, ..., 3:-2]
    out, expected = (np.zeros((*shape[:-1], shape[-1] + 2), "u1") for _ in range(2))
    assign(out[..., 1:-1], values)
    expected[..., 1:-1] = values
    assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), af.CorruptDataError),
        (lambda path: path.write_bytes(b""), af.CorruptDataError),
        (lambda path: path.write_bytes(path.read_bytes() * 2), af.CorruptDataError),
        (lambda path: path.write_bytes(bytes(10**6)), af.CorruptDataError),
        (lambda path: (path.unlink(), path.mkdir()), af.StoreError),
        (lambda path: (path.unlink(), path.symlink_to("nowhere")), af.StoreError),
        (lambda path: (path.unlink(), path.symlink_to(path.name)), af.StoreError),
    ],
)
def test_a_bad_chunk_among_good_ones_is_an_error_that_names_it(damage, error):
    af.create("a", (800,), dtype="u2", chunks=(100,))[...] = np.arange(800)
    damage(Path("a/c/5"))
    with pytest.raises(error, match="a/c/5"):
        af.open("a").read()


def test_a_held_lock_is_waited_for():
    os.mkdir("s")
    with ThreadPoolExecutor() as pool, KeyLock("s/b"):
        created = pool.submit(open_store("s").create, [(key, b"ours") for key in "abc"])
        while not (Path("s/a").exists() or created.done()):
            os.sched_yield()
        assert not Path("s/b").exists()
        Path("s/b").write_text("theirs")
    assert sorted(created.result()) == ["a", "c"]
    assert files("s") == {"a": b"ours", "b": b"theirs", "c": b"ours"}


def test_a_write_that_the_disk_cuts_short_publishes_nothing():
    script = """
import resource, signal; from arrayflow import compiled; from arrayflow.stores import open_store
compiled.expect(0); open_store("warm").create((key, b"") for key in "ab")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
open_store("s").create([("f/a", bytes(5)), ("f/b", bytes(20)), ("f/c", bytes(5))])
"""
    assert "s/f/b: File too large" in python("-c", script, check=False).stderr
    assert files("s") == {}


KILLED = """
import itertools, os, random, signal, time; from arrayflow import compiled; from arrayflow.stores import open_store
compiled.expect(0); store = open_store("s", durable=False)
[store.create((f"f/{key}", b"f/%d" % key * 999) for key in range(n, n + 3)) for n in (0, 3)]
for trial in range(40):
    if not (child := os.fork()):
        for n in itertools.count():
            store.create((key, key.encode() * 999) for key in (f"{trial}-{n // 2}/{n}-{k}" for k in range(32)))
    time.sleep(random.Random(trial).uniform(0.005, 0.02)); os.kill(child, signal.SIGKILL); os.wait()
"""


def test_kills_leave_whole_objects_and_empty_locks_that_share_no_file():
    subprocess.run([sys.executable, "-c", KILLED], check=True, timeout=300)
    store, locks = open_store("s"), list(Path("s").rglob("*.__lock"))
    assert all(store.get(key).data == key.encode() * 999 for key, _ in store.walk())
    assert not any(lock.read_bytes() for lock in locks)
    assert set(Counter(lock.stat().st_ino for lock in locks).values()) <= {1}
    assert store.sweep() > 0
    assert files("s").keys() == dict(store.walk()).keys()
    assert not list(Path("s").rglob("*.__tmp"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "chunks", "loaded"),
    [
        ({compiled.SETTING: ""}, 8000, False),
        ({compiled.SETTING: ""}, 9000, True),
        ({compiled.SETTING: "0"}, 9000, False),
        ({"NUMBA_DISABLE_JIT": "1"}, 9000, False),
    ],
)
def test_a_process_loads_the_loops_only_when_they_pay(monkeypatch, settings, chunks, loaded):
    af.create("a", (chunks,), dtype="u1", chunks=(1,))
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    script = "import arrayflow as af; from arrayflow import compiled; af.open('a').read(); print(any(compiled.loops))"
    assert python("-c", script).stdout.strip() == str(loaded)


def test_a_small_budget_is_not_spent_on_numba(monkeypatch):
    af.create("a", (9000,), dtype="u1", chunks=(1,))[::50] = 1
    monkeypatch.setenv(compiled.SETTING, "")
    script = "import sys, arrayflow as af; af.plan.copy('a', 'b', memory='99MiB', chunks=500).run()"
    assert "numba" not in python("-c", f"{script}; print(*sys.modules)").stdout.split()


def test_a_wrong_setting_is_refused(monkeypatch):
    monkeypatch.setattr(compiled, "_chunks", 0)
    monkeypatch.setenv(compiled.SETTING, "yes")
    with pytest.raises(af.ConfigError, match="1 for always"):
        af.create("a", (8,), dtype="u1", chunks=(1,)).read()
