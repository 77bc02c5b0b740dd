import io
import pickle
import threading
from pathlib import Path

import av
import numpy as np
import pydicom
import pytest
import soundfile
import tifffile
from PIL import Image

import arrayflow as af
from arrayflow import samples
from arrayflow.samples import index
from arrayflow.samples.history import History
from tests.support import assert_same, counting, noise, python


def picture(values, format):
    Image.fromarray(values).save(file := io.BytesIO(), format)
    return file.getvalue()


def video(count):
    with av.open(file := io.BytesIO(), "w", "mp4") as out:
        stream = out.add_stream("mpeg4", 10, width=128, height=96, gop_size=5, bit_rate=10**7, max_b_frames=2)
        for frame in noise((count, 96, 128, 3)):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        out.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as decoded:
        return file.getvalue(), np.stack([frame.to_ndarray(format="rgb24") for frame in decoded.decode()])


def chunk_count(url):
    return sum(1 for _ in af.stores.open_store(url).walk("chunks"))


def fetched(place):
    requests = place.server.requests("read")
    place.server.reset()
    return len(requests), sum(each.sent for each in requests)


def test_every_kind_comes_back_and_files_stay_as_they_are():
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    scan.set_pixel_data(counting(5, 6, dtype="int16"), "MONOCHROME2", 16)
    scan.save_as("scan.dcm", enforce_file_format=True)
    soundfile.write("sound.flac", noise((100, 2), "int16"), 8000)
    jpeg, (movie, frames), grey = picture(noise((9, 7, 3)), "JPEG"), video(3), noise((4, 5))
    cells = {
        "g/any": ("generic", counting(2, 0, 3), counting(2, 0, 3)),
        "jpeg": ("image", jpeg, np.asarray(Image.open(io.BytesIO(jpeg)))),
        "class": ({"kind": "class_label", "class_names": ["cat", "dog"]}, "dog", np.int64(1)),
        "g/box": ("bbox", [1, 2, 3, 4], np.array([1.0, 2, 3, 4])),
        "mask": ("mask", grey > 99, grey > 99),
        "audio": ("audio", "sound.flac", soundfile.read("sound.flac", dtype="float32")[0]),
        "video": ("video", movie, frames),
        "dicom": ("dicom", Path("scan.dcm"), counting(5, 6, dtype="int16")),
    }
    kinds = {name: cell[0] for name, cell in cells.items()} | {"../text": "text", "film": "sequence[image]"}
    table = samples.create("t", kinds)
    table.append(
        {name: cell[1] for name, cell in cells.items()} | {"../text": "é\0", "film": [picture(grey, "PNG"), grey.T]}
    )
    table.append({"g": {"box": np.zeros((0, 4), "float32")}, "../text": "", "film": []})
    for each in (table, table.commit() and pickle.loads(pickle.dumps(samples.open("t")))):
        for name, (_, _, expected) in cells.items():
            assert_same(np.asarray(each[name][0]), np.asarray(expected))
            assert each[name].shape(0) == expected.shape
        assert (each["jpeg"].file(0), each["video"].file(0), each["dicom"].file(0)) == (
            jpeg,
            movie,
            Path("scan.dcm").read_bytes(),
        )
        assert (each["../text"][:], each["film"][1], each[-1]["jpeg"], each["g"]["box"][1].shape) == (
            ["é\0", ""],
            [],
            None,
            (0, 4),
        )
        assert_same(each["film"][0, 0, 1:3], grey[1:3])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("image", np.zeros((4, 4)), "dtype is float64"),
        ("image", np.zeros(4, "uint8"), "rank 1"),
        ("image", picture(noise((64, 64)), "JPEG")[:900], "does not decode"),
        ("image", "absent.png", "absent.png"),
        ("video", b"#EXTM3U\n#EXTINF:1,\nother.ts\n", "does not decode"),
        ("label", 1.0, "dtype float64"),
        ("label", 2**63, "would change"),
        ("box", [1, 2, 3], "two numbers"),
        ("any", [[1], [1, 2]], "ragged"),
        ("any", [[1]], "rank 2"),
        ("any", [0.5], "would change"),
        ("text", b"bytes", "takes str"),
        ("lable", 1, "did you mean 'label'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_sample_names_its_column_and_row_and_leaves_no_part_of_the_row(name, value, message):
    kinds = {
        "image": "image",
        "label": "class_label",
        "box": "bbox",
        "any": "generic",
        "text": "text",
        "video": "video",
    }
    table = samples.create("t", {"first": "generic", **kinds})
    table.append({"image": noise((2, 2)), "any": [1]})
    with pytest.raises(af.ConfigError, match=f"column '{name}', row 1: .*{message}"):
        table.append({"first": 1.5, name: value})
    assert (len(table), table["first"].dtype) == (1, None)
    table.append({})
    assert set(table[1].values()) == {None}


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_jpeg_of_any_sort_decodes_as_in_pillow(mode):
    table = samples.create("t", {"image": "image"})
    for options in ({"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}):
        Image.fromarray(noise((37, 51, 3))).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
        table.append({"image": file.getvalue()})
        assert_same(table["image"][-1], np.asarray(Image.open(file)))


@pytest.mark.on("gcs")
def test_reads_fetch_only_what_they_need(place):
    kinds = {"image": {"kind": "image", "thumbnails": 16}, "label": "class_label", "video": "video"}
    table, big, (movie, frames) = samples.create(place.url, kinds, chunk_size=100_000), noise((2000, 1500)), video(150)
    table.extend({"image": noise((100, 100), seed=n), "label": n} for n in range(40))
    table.extend([{"image": big, "video": movie}, {"image": picture(big[:500], "PNG"), "video": frames}])
    table.commit()
    table = samples.open(place.url)
    assert table["image"][6].shape == (100, 100)
    fetched(place)
    assert_same(table["image"][7], noise((100, 100), seed=7))
    assert fetched(place) == (1, 10_000)
    assert (table["label"][:3], table["image"].shape(40), table["image"].thumbnail(40).shape) == (
        [0, 1, 2],
        big.shape,
        (16, 12),
    )
    assert fetched(place)[1] < 10_000
    for row in (40, 41):
        assert_same(table["image"][row, :64, :64], big[:64, :64])
        assert fetched(place)[1] < 110_000
        assert_same(table["video"][row, 77], frames[77])
        assert fetched(place)[1] < len(movie) / 4
        for key in (np.s_[140:9:-37, :4], np.s_[[3, 149, 3]], np.s_[-1, ..., 0]):
            assert_same(table["video"][(row, *(key if isinstance(key, tuple) else [key]))], frames[key])
        fetched(place)
    assert table["image"].file(41) == picture(big[:500], "PNG")
    cached = samples.open(place.url, cache="10MB")
    cached["image"][0]
    fetched(place)
    assert (cached["image"][1].shape, fetched(place)) == ((100, 100), (0, 0))


def test_compaction_repairs_the_layout_and_old_versions_stay():
    table = samples.create("t", {"a": "generic"}, chunk_size=1000, durable=False)
    for n in range(30):
        table.append({"a": noise(100, seed=n)})
        version = table.commit()
    table["a"][3, :2] = 0
    table.compact()
    table.commit()
    (runs,) = table._draft.tracks["a"]["data"].index.between(0, 30, table._history.objects)
    assert runs[:, index.COUNT].tolist() == [10, 10, 10]
    assert samples.open("t")["a"][3].tolist() == [0, 0, *samples.open("t", version=version)["a"][3, 2:]]
    before = chunk_count("t")
    table.compact()
    assert chunk_count("t") == before


def test_log_diff_branches_and_schema_changes():
    table = samples.create("t", {"a": "generic", "b": "text"})
    table.extend({"a": n, "b": "x"} for n in range(5))
    first = table.commit("load")
    table["a"][1] = table["a"][2] = 9
    table.drop_column("b")
    table.add_column("c", "class_label")
    table.append({"c": 1})
    table.commit("change")
    assert [each.message for each in table.log()] == ["change", "load", "create"]
    assert table.diff(first) == samples.Diff((5, 6), ["c"], ["b"], {"a": [range(1, 3)]})
    old = samples.open("t", "r+", version=first)
    assert (old.columns, old[1]) == ({"a": "generic", "b": "text"}, {"a": 1, "b": "x"})
    for handle, message in ((old, "branch"), (samples.open("t"), "r\\+")):
        with pytest.raises(af.ConfigError, match=message):
            handle.append({})
    with pytest.raises(IndexError, match="strict=False"):
        table["a"][6] = 1
    old.branch("other")
    old["b"][0] = "y"
    old.commit()
    assert (table.branches(), samples.open("t", branch="other")["b"][0], len(samples.open("t"))) == (
        ["main", "other"],
        "y",
        6,
    )
    with pytest.raises(af.ExistsError):
        samples.create("t", {})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda t: t.drop_column("a"), lambda t: t.append({"a": 1})),
        (lambda t: t.append({"a": 1}), lambda t: t.drop_column("a")),
        (lambda t: t.append({"a": 1}), lambda t: t.append({"a": 0.5})),
        (lambda t: t.add_column("b"), lambda t: t.add_column("b", "text")),
        (lambda t: t.add_column("b"), lambda t: t.add_column("b/c")),
    ],
)
def test_changes_of_the_schema_conflict_and_a_branch_keeps_the_loser(first, second):
    one, other = samples.create("t", {"a": "generic"}), samples.open("t", "r+")
    first(one), second(other), one.commit()
    with pytest.raises(af.ConflictError, match="branch"):
        other.commit()
    other.branch("mine")
    assert other.commit() == samples.open("t", branch="mine").version


@pytest.mark.on("local", "gcs", "minio")
def test_concurrent_appenders_all_land_once(root):
    samples.create(root, {"a": "generic"})

    def append(who):
        table = samples.open(root, "r+")
        for n in range(3):
            table.append({"a": 10 * who + n})
            table.commit()

    threads = [threading.Thread(target=append, args=(who,)) for who in range(3)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert sorted(samples.open(root)["a"]) == [0, 1, 2, 10, 11, 12, 20, 21, 22]


def test_a_commit_whose_reply_was_lost_does_not_land_twice(monkeypatch):
    table, move = samples.create("t", {"a": "generic"}), History.move
    table.append({"a": 1})
    with monkeypatch.context() as patch:
        patch.setattr(History, "move", lambda *args: move(*args) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            table.commit()
    with pytest.raises(af.ConfigError, match="may have landed"):
        table.append({"a": 3})
    (other := samples.open("t", "r+")).append({"a": 2})
    other.commit(), table.commit()
    assert samples.open("t")["a"][:] == [1, 2]


def test_a_kill_loses_only_what_was_not_committed_and_damage_is_an_error():
    code = "t = af.samples.create('t', {'a': 'text'}, chunk_size=9); t.append({'a': 'first'}); t.commit()"
    python(
        "-c",
        f"import os, arrayflow as af; {code}; t.extend([dict(a='later')] * 9); os.kill(os.getpid(), 9)",
        check=False,
    )
    assert samples.open("t")["a"][:] == ["first"]
    (chunk,) = (path for path in Path("t/chunks").glob("*/*") if b"first" in path.read_bytes())
    for damaged in (chunk.read_bytes().replace(b"first", b"frist"), chunk.read_bytes()[:25], b""):
        chunk.write_bytes(damaged)
        with pytest.raises(af.CorruptDataError, match=chunk.parent.name):
            samples.open("t")[0]


def test_the_index_of_a_petabyte_is_under_150_mb():
    """One page stands for all: chunks of 8 MB, of pictures of 100 kB on average, and a writer for each 1,000."""
    ends = np.cumsum(np.random.default_rng(0).lognormal(11.4, 0.5, 90 * index.PAGE_RUNS))
    starts = np.searchsorted(ends, np.arange(index.PAGE_RUNS + 1) * 8e6)
    number, writers = np.arange(index.PAGE_RUNS), noise(index.PAGE_RUNS, "uint64") >> 2
    runs = np.column_stack(
        [starts[:-1], np.diff(starts), writers[number // 1000].astype(int), number % 1000, 0 * number]
    )
    size = len(index.encode_page(runs)) * 1e15 / 8e6 / index.PAGE_RUNS
    assert round(size / 1e6) == 73  # The figure in the docs.


@pytest.mark.parametrize(
    ("dtype", "shape"), [("uint16", (4, 5, 3)), ("uint32", (4, 5)), ("int8", (4, 5)), ("float64", (4, 5))]
)
def test_a_tiff_keeps_its_values(dtype, shape):
    tifffile.imwrite("a.tif", values := noise(shape, dtype))
    (table := samples.create("t", {"image": "image"})).append({"image": "a.tif"})
    assert_same(table["image"][0], values)


def test_palettes_huge_integers_and_a_table_that_is_replaced():
    colours = np.array([[[200, 10, 10], [0, 0, 250]]], "uint8")
    table = samples.create("t", {"image": "image", "mask": "mask", "g/ids": "generic"})
    table.append({"image": (gif := picture(colours, "GIF")), "mask": gif, "g/ids": [2**63 + 1, 1]})
    assert_same(table["image"][0], colours)
    assert (sorted(table["mask"][0].flat), table[:1]["g"]["ids"][0].tolist()) == ([0, 1], [2**63 + 1, 1])
    assert ("g" in table, "mask" in table, "ids" in table) == (True, True, False)
    samples.create("t", {}, overwrite=True)
    with pytest.raises(af.ConflictError, match="replaced"):
        table.diff("main")
