import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import arrayflow as af
from arrayflow.runtime import other_blocks, receipts
from tests.support import counting, stored


def relabelled(mapping, **options):
    return af.plan.relabel("labels.zarr", "out.zarr", mapping=mapping, **{"block": 4, **options})


@pytest.fixture(autouse=True)
def _labels():
    stored(counting(16, dtype="uint8"), 4, "labels.zarr")


def test_a_run_says_that_it_overwrites_an_edit_and_keeps_a_copy(engine):
    relabelled({}).run()
    relabelled({15: 1}).run()  # The receipt of the edited block stays that of the first plan.
    af.open("out.zarr", "r+")[5] = 99
    plan = relabelled({15: 2})
    assert "a run will overwrite any edit" in str(plan.status())
    with pytest.warns(UserWarning, match="overwrote 1 stored object that had been changed"):
        report = plan.run(**engine)
    ((folder, count),) = report.overwritten.items()
    assert (count, plan.output[5].read()) == (1, counting(16)[5])
    assert folder in str(report)
    assert af.runs("out.zarr")[-1].report.overwritten == report.overwritten
    plan.clean()
    shutil.copytree(folder, "out.zarr", dirs_exist_ok=True)
    assert af.open("out.zarr")[5].read() == 99


@pytest.mark.on("local", "gcs", "minio")
def test_erasing_a_chunk_and_painting_an_empty_one_are_edits_too(root):
    plan = af.plan.copy(np.repeat([0, 1, 2], 2), root, chunks=2)
    plan.run()
    af.open(root, "r+")[:4] = [7, 7, 0, 0]
    with pytest.warns(UserWarning, match="overwrote 2 stored objects"):
        plan.run()
    assert plan.output.read().tolist() == [0, 0, 1, 1, 2, 2]


def test_a_run_that_fails_says_so_too():
    relabelled({}).run()
    af.open("out.zarr", "r+")[5] = 99
    with pytest.warns(UserWarning, match="overwrote 1"), pytest.raises(af.TaskError):
        relabelled({n: n for n in range(12)}, missing="error").run()


def test_the_writes_of_plans_and_a_move_are_no_edits():
    relabelled({}).run()
    shutil.copytree("out.zarr/_arrayflow/receipts", "receipts")
    relabelled({1: 2}).run()
    shutil.copytree("receipts", "out.zarr/_arrayflow/receipts", dirs_exist_ok=True)  # as if killed before its receipt
    assert not relabelled({1: 2}).run().overwritten
    relabelled({1: 3}, block=16).run()
    assert not relabelled({1: 4}).run().overwritten
    shutil.move(shutil.copytree("out.zarr", "copy.zarr", copy_function=shutil.copy), "moved.zarr")
    assert not af.plan.relabel("labels.zarr", "moved.zarr", mapping={1: 5}, block=4).run().overwritten
    assert not [path for path in Path("moved.zarr/_arrayflow").glob("overwritten/**/*") if path.is_file()]


def test_a_correction_in_place_is_an_edit():
    relabelled({}).run()
    af.plan.relabel("out.zarr", "out.zarr", mapping={2: 3}, block=16).run()
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        relabelled({}).run()


def copied(**options):
    return af.plan.copy("labels.zarr", "out.zarr", **options)


def doubled(**options):
    return af.plan.map_blocks(lambda block: 2 * block, "labels.zarr", "out.zarr", **options)


HISTORIES = {
    "other blocks": lambda: [relabelled({}), relabelled({}, block=8)],
    "other blocks and back": lambda: [relabelled({}), relabelled({4: 1}, block=16), relabelled({})],
    "another builder": lambda: [copied(block=4), doubled(block=4)],
    "a region in between": lambda: [copied(block=8), doubled(block=8, region=np.s_[4:12]), copied(block=8)],
    "a region last": lambda: [copied(block=8), doubled(block=8, region=np.s_[4:12])],
    "a trial elsewhere": lambda: [copied(region=np.s_[:2]), copied()],
    "a region elsewhere": lambda: [copied(block=4, region=np.s_[12:]), copied(block=4, region=np.s_[:8])],
    "a region first": lambda: [copied(block=16, region=np.s_[:8]), doubled(block=16)],
}


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("value", [99, 0, None], ids=["painted", "erased", "left alone"])
def test_an_edit_is_noticed_whatever_wrote_there_before(history, value):
    *before, last = HISTORIES[history]()
    for plan in before:
        assert not plan.run().overwritten
    if value is None:
        assert not last.run().overwritten
        return
    if not value and "elsewhere" in history:
        af.open("out.zarr", "r+")[4:8] = value  # Nothing is there to erase.
        assert not last.run().overwritten
        return
    af.open("out.zarr", "r+")[4:8] = value
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        (folder,) = last.run().overwritten
    assert not last.run().overwritten
    if value:
        shutil.copytree(folder, "out.zarr", dirs_exist_ok=True)
        assert af.open("out.zarr")[4:8].read().tolist() == [value] * 4


def test_an_edit_under_other_blocks_is_noticed_on_every_engine(engine):
    relabelled({}).run()
    af.open("out.zarr", "r+")[5] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        relabelled({}, block=8).run(**engine)


def test_an_edit_is_still_noticed_after_a_run_with_other_blocks_has_failed():
    relabelled({}).run()
    af.open("out.zarr", "r+")[15] = 99
    with pytest.raises(af.TaskError):
        relabelled({n: n for n in range(12)}, missing="error", block=8).run()
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        relabelled({}, block=8).run()


def test_an_edit_in_the_last_block_is_noticed_when_the_source_grows():
    copied(block=32).run()
    af.open("out.zarr", "r+")[5] = 99
    af.open("labels.zarr", "r+").resize((24,))
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        copied(block=32).run()


def test_an_edit_in_a_coarse_level_is_noticed_under_other_blocks():
    stored(counting(16, 8, dtype="uint8"), 4, "plane.zarr")
    af.plan.pyramid("plane.zarr", "image.zarr", levels=2, chunks=4, block=8).run()
    af.open("image.zarr/1", "r+")[1, 1] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object.*image.zarr/1"):
        af.plan.pyramid("plane.zarr", "image.zarr", levels=2, chunks=4, block=16).run()


def test_a_correction_in_place_is_an_edit_even_with_the_same_blocks():
    relabelled({}).run()
    af.plan.relabel("out.zarr", "out.zarr", mapping={2: 3}, block=4).run()
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        relabelled({}).run()


@pytest.mark.parametrize("limit", ["MOST_RECEIPTS", "MOST_OBJECTS", "MOST_CHANGED"])
def test_a_run_says_so_if_the_target_is_too_large_to_check(monkeypatch, limit):
    monkeypatch.setattr(other_blocks, limit, 1)
    relabelled({}).run()
    af.open("out.zarr", "r+")[:8] = 99
    with pytest.warns(UserWarning, match="any edit by hand in .*out.zarr has been overwritten"):
        assert len(relabelled({}, block=8).run().unchecked) == 1
    assert not relabelled({1: 2}, block=8).run().unchecked  # Its own receipts are now the latest.


def test_a_task_that_is_retried_after_its_write_keeps_the_copy_of_the_edit(monkeypatch):
    relabelled({}).run()
    af.open("out.zarr", "r+")[5] = 99
    save = receipts.save

    def fail_once(*arguments):
        monkeypatch.setattr(receipts, "save", save)
        raise ConnectionError

    monkeypatch.setattr(receipts, "save", fail_once)
    with pytest.warns(UserWarning, match="overwrote"):
        (folder,) = relabelled({4: 1}).run(workers=1).overwritten
    shutil.copytree(folder, "out.zarr", dirs_exist_ok=True)
    assert af.open("out.zarr")[5].read() == 99


@pytest.mark.parametrize("storage", [{"chunks": 4}, {"chunks": 2, "shards": 16}], ids=["chunk", "shard"])
def test_regions_that_share_an_object_do_not_take_each_others_writes_for_edits(storage):
    def both(gain):
        for region in (np.s_[:6], np.s_[6:]):
            yield af.plan.copy(af.lazy("labels.zarr") * gain, "out.zarr", region=region, **storage).run().overwritten

    assert not any([*both(2), *both(3), *both(4)])
    af.open("out.zarr", "r+")[5] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        list(both(4))


def test_plans_for_the_slices_of_one_chunk_do_not_take_each_others_writes_for_edits():
    out = af.create("out.zarr", (3, 16), dtype="uint8", chunks=(3, 4))
    for gain in (2, 3):
        for row in range(3):
            assert not af.plan.copy(af.lazy("labels.zarr") * gain, out[row]).run().overwritten


@pytest.mark.parametrize("cut", [4, 3])
def test_appending_an_earlier_piece_again_notices_an_edit(cut):
    whole = xr.Dataset({"v": ("t", np.ones(8))}, {"t": np.arange(8)})
    first, second = (whole.isel(t=part) for part in (slice(cut), slice(cut, None)))
    for piece in (first, second, first, second):
        assert not af.plan.append(piece, "out.zarr", dim="t", chunks={"t": 4}).run().overwritten
    af.open("out.zarr/v", "r+")[1] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        af.plan.append(first, "out.zarr", dim="t", chunks={"t": 4}).run()


def test_appending_the_piece_that_created_a_dataset_again_notices_an_edit():
    whole = xr.Dataset({"v": ("t", np.ones(8))}, {"t": np.arange(8)})
    for part in (slice(4), slice(4, None)):
        af.plan.append(whole.isel(t=part), "out.zarr", dim="t", chunks={"t": 4}).run()
    af.open("out.zarr/v", "r+")[1] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        af.plan.append(whole.isel(t=slice(4)), "out.zarr", dim="t", chunks={"t": 4}).run()


STORAGES = {"chunks": {"chunks": 4}, "shards": {"chunks": 2, "shards": 8}, "n5": {"chunks": 4, "format": "n5"}}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("first", [12, 6], ids=["apart", "adjacent"])
@pytest.mark.parametrize("index", [1, 5, None])
def test_a_new_region_notices_what_was_painted_in_a_block_that_it_cuts(storage, first, index):
    copied(block=16, region=np.s_[first:], **STORAGES[storage]).run()
    plan = copied(block=16, region=np.s_[:6], **STORAGES[storage])
    if index is None:
        assert not plan.run().overwritten
        return
    af.open("out.zarr", "r+")[index] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        (folder,) = plan.run().overwritten
    shutil.copytree(folder, "out.zarr", dirs_exist_ok=True)
    assert af.open("out.zarr")[index].read() == 99


def test_a_new_region_notices_what_was_painted_in_a_coarse_level():
    stored(counting(16, 8, dtype="uint8"), 4, "plane.zarr")
    af.plan.pyramid("plane.zarr", "image.zarr", levels=2, chunks=4, region=np.s_[12:]).run()
    af.open("image.zarr/1", "r+")[1, 1] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object.*image.zarr/1"):
        af.plan.pyramid("plane.zarr", "image.zarr", levels=2, chunks=4, region=np.s_[:4]).run()


def test_a_fill_value_of_nan_is_no_edit():
    for region in (np.s_[:2], np.s_[2:]):
        plan = af.plan.copy(np.ones(4), "out.zarr", chunks=4, fill_value=np.nan, region=region)
        assert not plan.run().overwritten


def test_what_was_painted_in_a_block_that_had_failed_is_an_edit():
    with pytest.raises(af.TaskError):
        relabelled({n: n for n in range(12)}, missing="error").run()
    af.open("out.zarr", "r+")[15] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        relabelled({}).run()


def written_in_pieces(way):
    """A function that gives the plan for one element of a chunk of four, and the array that it writes to."""
    values = np.arange(1.0, 5)
    if way == "append":
        whole = xr.Dataset({"v": ("t", values)}, {"t": np.arange(4)})
        return lambda n, gain: af.plan.append(
            gain * whole.isel(t=[n]), "out.zarr", dim="t", chunks={"t": 4}
        ), "out.zarr/v"
    if way == "region":
        return lambda n, gain: af.plan.copy(gain * values, "out.zarr", chunks=4, region=np.s_[n : n + 1]), "out.zarr"
    out = stored(-values, 4, "out.zarr")
    return lambda n, gain: af.plan.copy(gain * values[n : n + 1], out[n : n + 1]), "out.zarr"


@pytest.mark.parametrize("way", ["append", "region", "own array"])
@pytest.mark.parametrize("is_edited", [True, False])
def test_an_edit_is_still_noticed_after_neighbours_have_written_the_rest_of_its_chunk(way, is_edited):
    piece, url = written_in_pieces(way)
    piece(0, 1).run()
    piece(1, 1).run()
    if is_edited:
        af.open(url, "r+")[1] = 99
    assert not any(piece(n, gain).run().overwritten for n, gain in [(2, 1), (3, 1), (3, 2)])
    if not is_edited:
        assert not any(piece(n, 3).run().overwritten for n in range(4))
        return
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        (folder,) = piece(1, 1).run().overwritten
    shutil.copytree(folder, url, dirs_exist_ok=True)
    assert af.open(url)[1].read() == 99


@pytest.mark.parametrize("way", ["append", "region", "own array"])
def test_an_edit_is_still_noticed_after_a_neighbour_has_left_its_chunk_as_it_was(way):
    piece, url = written_in_pieces(way)
    for n in range(4):
        piece(n, 1).run()
    af.open(url, "r+")[1] = 99
    assert not piece(2, 1).run().overwritten
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        piece(1, 1).run()
    assert not any(piece(n, 2).run().overwritten for n in range(4))


@pytest.mark.parametrize("is_first", [True, False])
def test_erasing_a_chunk_is_still_noticed_after_a_neighbour_has_written_to_it(is_first):
    if not is_first:
        copied(region=np.s_[12:]).run()
    copied(region=np.s_[:2]).run()
    af.open("out.zarr", "r+")[:2] = 0
    assert not copied(region=np.s_[2:4]).run().overwritten
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        copied(region=np.s_[:2]).run()


def test_an_output_that_a_plan_created_is_guarded_when_it_is_passed_as_an_array():
    copied(region=np.s_[8:]).run()
    (out := af.open("out.zarr", "r+"))[1] = 99
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        af.plan.copy("labels.zarr", out).run()


@pytest.mark.parametrize("cut", [3, 4, 8])
@pytest.mark.parametrize("levels", [2, 3])
def test_regions_of_a_pyramid_do_not_take_each_others_writes_for_edits(cut, levels):
    def regions(gain):
        for region in (np.s_[:cut], np.s_[cut:]):
            plan = af.plan.pyramid(gain * counting(16, 8), "image.zarr", levels=levels, chunks=4, region=region)
            yield plan.run().overwritten

    assert not any([*regions(1), *regions(2), *regions(3)])
    af.open(f"image.zarr/{levels - 1}", "r+")[0, 0] = -1
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        list(regions(3))


def test_the_first_run_notices_an_edit_in_a_block_that_it_has_not_reached(monkeypatch):
    save = receipts.save

    def edit_after_the_first_task(*arguments):
        monkeypatch.setattr(receipts, "save", save)
        save(*arguments)
        af.open("out.zarr", "r+")[15] = 99

    monkeypatch.setattr(receipts, "save", edit_after_the_first_task)
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        (folder,) = relabelled({}).run(workers=1).overwritten
    shutil.copytree(folder, "out.zarr", dirs_exist_ok=True)
    assert af.open("out.zarr")[15].read() == 99
