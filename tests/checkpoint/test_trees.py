"""One host."""

import collections
import json
import os
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zarr

import arrayflow as af
from arrayflow import checkpoint
from arrayflow.checkpoint import Shard
from arrayflow.checkpoint.parameters import Parameter
from arrayflow.stores import disk
from tests.support import FLOATS, INTEGERS, assert_same, by_tensorstore, counting, files, noise, python

Pair = collections.namedtuple("Pair", "first second")
TREE = {"params": {"w": counting(6, 4), "b": counting(4)}, "a/b": [counting(2), 7], "step": 3}


def saved(tree=TREE, step=1, url="c", **options):
    checkpoint.save(url, tree, step, **options).result()
    return url


def folder(name):
    (found,) = Path("c").glob(f"data/*/*/{name}")
    return found


def assert_equal_trees(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_equal_trees(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    else:
        assert repr(found) == repr(expected)


def test_a_tree_comes_back_as_it_was(root):
    keys = [
        "",
        ".",
        "..",
        "../../x",
        "a/b",
        "a.b",
        "A.B",
        "zarr.json",
        "index.json",
        "_ranks",
        "\0\n",
        "é" * 300,
        "\ud800",
    ]
    tree = {
        "keys": {key: counting(2) + n for n, key in enumerate([*keys, 1, "1"])},
        "plain": (None, True, 2**80, -0.0, float("nan"), float("inf"), 1j, "text", b"\xff", [], {}, ()),
        "odd": [np.float32(2), np.array(3), np.zeros((0, 3)), np.zeros(5), counting(4, 6).T[::2], np.array(-0.0)],
    }
    assert checkpoint.steps(root) == []
    assert_equal_trees(checkpoint.restore(saved(tree, 0, root)), tree)
    assert_equal_trees(checkpoint.restore(saved(counting(3).astype(">i4"), 1, root)), counting(3))
    assert os.listdir() in ([], ["store"])


@pytest.mark.parametrize("compression", ["zstd", "blosc", None])
def test_tensorstore_reads_every_dtype(compression):
    tree = {name: noise((5, 7), name) for name in [*INTEGERS, *FLOATS, "complex64"]}
    extra = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]
    tree |= {name: counting(5, 7).astype(getattr(ml_dtypes, name)) for name in extra}
    tree["large"] = noise((1500, 1001), "float32")
    assert_equal_trees(checkpoint.restore(saved(tree, compression=compression)), tree)
    for name, values in tree.items():
        assert_equal_trees(by_tensorstore(folder(name)), values)
    assert_same(zarr.open_array(folder("large"))[...], tree["large"])


def test_save_returns_before_it_writes_and_later_changes_do_not_count(monkeypatch):
    gate, write, values = threading.Event(), Parameter.write, counting(100)
    monkeypatch.setattr(Parameter, "write", lambda *args: gate.wait() and write(*args))
    tree = {"w": values, "list": [1]}
    pending = checkpoint.save("c", tree, step=5)
    try:
        values[:], tree["list"][0] = 0, 2
        assert (pending.done(), checkpoint.steps("c")) == (False, [])
        with pytest.raises(TimeoutError):
            pending.result(0.01)
    finally:
        gate.set()
    pending.result()
    assert_equal_trees(checkpoint.restore("c"), {"w": counting(100), "list": [1]})


def test_a_failure_reaches_the_next_save_once_or_else_the_exit():
    saved()
    checkpoint.save("c", {"other": 1}, step=1)
    with pytest.raises(af.ExistsError, match="step 1 already"):
        checkpoint.save("c", TREE, step=2)
    assert_equal_trees(checkpoint.restore(saved(step=2), 1), TREE)
    code = "import arrayflow as af, numpy; af.checkpoint.save('c', 0, 1); af.checkpoint.save('d', numpy.ones(9), 1)"
    assert "step 1 already" in python("-c", code).stderr
    assert checkpoint.restore("d").sum() == 9


@pytest.mark.on("local", "gcs", "minio")
def test_keep_prunes_only_older_steps_and_only_after_publishing(root, monkeypatch):
    for step in (9, 10, 100, 200):
        saved({"w": counting(3) * step}, step, root, keep=3)
    assert checkpoint.steps(root) == [10, 100, 200]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(Parameter, "write", lambda *_: 1 / 0)
        saved(step=250, url=root, keep=1)
    assert checkpoint.steps(root) == [10, 100, 200]
    assert checkpoint.steps(saved(step=50, url=root, keep=1)) == [50, 100, 200]
    assert checkpoint.restore(root)["w"][0] == 200
    assert checkpoint.steps(saved(step=300, url=root, keep=2)) == [200, 300]
    assert af.stores.open_store(root).names("data") == ["200", "300"]
    with pytest.raises(af.NotFoundError, match="no step 50; choose from 200, 300"):
        checkpoint.restore(root, step=50)


def test_select_reads_only_its_part():
    saved()
    os.remove(folder("params.b") / "c" / "0")
    for select in ("params/w", ("params", "w"), ["params/w"], lambda path: path[-1] == "w"):
        assert_equal_trees(checkpoint.restore("c", select=select), {"params": {"w": counting(6, 4)}})
    assert_equal_trees(checkpoint.restore("c", select=["step", ("a/b", 1)]), {"a/b": [None, 7], "step": 3})
    with pytest.raises(af.ConfigError, match="did you mean 'params'"):
        checkpoint.restore("c", select="parms")


def test_like_gives_parts_and_containers():
    like = {"a/b": Pair(np.empty(2, "int32"), 0), "params": {"w": Shard(None, np.s_[..., 1:3], (6, 4))}}
    found = checkpoint.restore(saved(), like=like)
    assert_equal_trees(found["a/b"], Pair(counting(2), 7))
    assert_same(found["params"]["w"].data, counting(6, 4)[:, 1:3])
    assert_equal_trees(checkpoint.restore("c", like={"params": None}), {"params": TREE["params"]})


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": np.empty((4, 6), "int32")}, r"'params/w' was saved with shape \(6, 4\)"),
        ({"w": np.empty((6, 4), "int64")}, "'params/w'.*dtype int64"),
        ({"w": Shard(None, slice(2), (8, 4))}, "'params/w' was saved"),
        ({"w": Shard(np.empty(3, "int32"), slice(2), (6, 4))}, "'params/w' has data of shape"),
        ({"w": {}}, "'params/w' is a dict"),
        ({"w": np.int32}, "'params/w' is a type"),
        ({"v": None}, "no 'params/v'"),
    ],
)
def test_a_mismatch_names_the_parameter(like, message):
    with pytest.raises(af.ConfigError, match=message):
        checkpoint.restore(saved(), like={"params": like})


@pytest.mark.parametrize("compression", ["zstd", None])
def test_any_damage_is_an_error_or_harmless(compression):
    saved({"w": counting(4), "v": counting(4) + 1, "rate": 0.5}, compression=compression)
    chunk, index = folder("w") / "c" / "0", folder("index.json")
    for path, damaged, message in [
        (chunk, chunk.read_bytes()[:-1] + b"\7", "in 'w'.*checksum"),
        (chunk, (folder("v") / "c" / "0").read_bytes(), "in 'w'.*checksum"),
        (chunk, None, "in 'w'.*missing"),
        (index, index.read_bytes().replace(b"0.5", b"0.7"), "index.json"),
        (Path("c/steps/1.json"), b'{"state": "whole", "save": "../.."}', "no record"),
        (Path("c/steps/1.json"), json.dumps({"version": 2}).encode(), "newer arrayflow"),
    ]:
        good = path.read_bytes()
        path.unlink() if damaged is None else path.write_bytes(damaged)
        with pytest.raises(af.CorruptDataError, match=message):
            checkpoint.restore("c")
        path.write_bytes(good)


def circle():
    (tree := []).append(tree)
    return tree


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"a": {"f": print}}, {}, "'a/f' is a builtin.*nothing is pickled"),
        ({"a": np.array([None])}, {}, "dtype object"),
        ({(1, 2): 0}, {}, "use str or int"),
        (circle(), {}, "64 deep"),
        ({"a": Shard(np.ones(3), slice(0, 4), (8,))}, {}, "has data of shape"),
        ({"a": Shard(np.ones(4), slice(0, 8, 2), (8,))}, {}, "no step"),
        ({}, {"keep": 0}, "keep"),
        ({}, {"rank": 2, "world": 2}, "does not exist"),
        ({}, {"world": 2}, "both"),
        ({}, {"compression": "jpeg"}, "zstd"),
    ],
)
def test_wrong_input_is_refused_at_once(tree, options, message):
    with pytest.raises(af.ConfigError, match=message):
        checkpoint.save("c", tree, 1, **options)
    assert not files()


@pytest.mark.parametrize("durable", [True, False])
def test_large_chunks_that_are_synced_go_past_the_cache_from_the_start_of_a_page(durable, monkeypatch):
    offsets, write = [], disk._write_directly

    def noting(fd, data):
        offsets.append(np.frombuffer(data, "u1").ctypes.data % 4096)
        return write(fd, data)

    monkeypatch.setattr(disk, "_write_directly", noting)
    weights = np.random.default_rng(0).standard_normal((3, 2**21), "f4")
    saved({"w": weights, "b": weights[0, :9]}, durable=durable)
    assert offsets == [0, 0, 0] * durable
    assert_same(checkpoint.restore("c")["w"], weights)
    assert_same(by_tensorstore(folder("w")), weights)
