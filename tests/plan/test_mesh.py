import json
import os
from pathlib import Path

import cloudvolume
import DracoPy
import numpy as np
import pytest
import zmesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial import cKDTree

import arrayflow as af
from arrayflow.formats.precomputed import meshes
from arrayflow.ops.meshing import surfaces
from tests.support import fresh, python, shapes, sizes, stored


def blobs(shape, count=5, seed=0, sigma=3):
    """Objects that touch each other and the edges, with some background."""
    fields = ndimage.gaussian_filter(np.random.default_rng(seed).random((count + 1, *shape)), (0, *[sigma] * 3))
    return fields.argmax(0).astype("uint32")


def volume_of(mesh):
    return np.linalg.det((mesh.vertices - mesh.vertices[0])[mesh.faces]).sum() / 6


def assert_closed(mesh):
    """Each edge is passed once in each direction, so there is no seam, hole or fold."""
    edges = [tuple(edge) for turn in ([0, 1], [1, 2], [2, 0]) for edge in mesh.faces[:, turn].tolist()]
    assert len(set(edges)) == len(edges) > 0
    assert set(edges) == {(b, a) for a, b in edges}


def triangles(vertices, faces):
    """In halves of a voxel, each starting at its least corner."""
    corners = [list(map(tuple, each)) for each in np.rint(2 * vertices).astype(int)[faces].tolist()]
    return sorted(min(each[n:] + each[:n] for n in range(3)) for each in corners)


def shards(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.shard")}


@pytest.fixture
def many_levels(monkeypatch):
    monkeypatch.setattr(surfaces, "_WORTH_A_LEVEL", 100)


@settings(max_examples=15)
@given(st.data())
def test_unsimplified_meshes_are_those_of_the_whole_volume(data):
    shape = data.draw(shapes(3, 3, 12))
    labels = blobs(shape, seed=data.draw(st.integers(0, 9)), sigma=data.draw(st.sampled_from([0, 1.5])))
    options = {"chunks": data.draw(sizes(3, 2, 9)), "shard_bits": data.draw(st.integers(0, 2))}
    plan = af.plan.mesh(stored(labels, data.draw(sizes(3, 3, 9))), fresh(""), simplify=1, levels=1, **options)
    report = plan.run()
    whole = zmesh.Mesher((1, 1, 1))
    whole.mesh(np.asfortranarray(np.pad(labels, 1).T))
    assert sorted(plan.output) == sorted(set(np.unique(labels)) - {0})
    assert report.result["objects"] == len(plan.output)
    for number, found in plan.output.items():
        expected = whole.get(number)
        assert triangles(*found) == triangles(expected.vertices - 1, expected.faces)
        assert np.abs(found.vertices - np.rint(2 * found.vertices) / 2).max() < 0.001


@pytest.mark.parametrize(("sigma", "voxel_size"), [(3, 1), (1, (40, 4, 4)), (0, (1, -2, 1))])
def test_every_level_is_closed_and_faces_outwards(sigma, voxel_size, many_levels):
    labels = blobs((32, 41, 37) if sigma else (16, 20, 18), 3, sigma=sigma)
    plan = af.plan.mesh(labels, "meshes", chunks=16, voxel_size=voxel_size, levels=4)
    plan.run()
    voxel = abs(np.prod(np.broadcast_to(voxel_size, 3)))
    for number in (1, 2, 3):
        levels = [plan.output.read(number, level) for level in range(4)]
        for each in levels:
            assert_closed(each)
        assert 0 < volume_of(levels[0]) < 1.05 * (labels == number).sum() * voxel
        assert len(levels[-1].faces) < len(levels[0].faces)


def test_simplifying_stays_near_the_surface():
    labels = blobs((64, 64, 64), sigma=6)
    exact, simple = (af.plan.mesh(labels, f"meshes{n}", simplify=n) for n in (1, 8))
    af.plan.together(exact, simple).run()
    for number, found in simple.output.items():
        assert 6 < len(exact.output[number].faces) / len(found.faces) < 8.5
        assert cKDTree(exact.output[number].vertices).query(found.vertices[found.faces].mean(1))[0].max() < 1.5
        assert volume_of(found) == pytest.approx((labels == number).sum(), rel=0.05)


def test_a_single_voxel_keeps_its_volume():
    plan = af.plan.mesh(np.ones((1, 1, 1), bool), "meshes")
    plan.run()
    assert volume_of(plan.output[1]) == pytest.approx(1 / 6, rel=0.01)


def test_no_triangle_of_a_coarser_level_crosses_an_octant(many_levels):
    made = surfaces.Surfaces((16, 16, 16), (1, 1, 1), 2, 3)
    labels, finest = np.pad(blobs((46, 46, 46), 1) == 1, ((1, 2),) * 3).astype("uint8"), {}
    for position in np.ndindex(3, 3, 3):
        for _, surface in made.marched(labels[tuple(slice(16 * n, 16 * n + 17) for n in position)]):
            finest[position] = made.fragment(surface)
    levels = made.coarser(finest)
    assert [len(level) for level in levels] == [8, 1]
    for fragment in (each for level in levels for each in level.values()):
        found = DracoPy.decode(fragment)
        corners = found.points[found.faces]
        assert ((corners <= 2**15).all(1) | (corners >= 2**15).all(1)).all()


@pytest.mark.long
def test_the_files_depend_on_no_engine_block_or_chunk(engine):
    labels = blobs((40, 33, 50))
    af.plan.mesh(labels, "expected", chunks=16, shard_bits=1, block=64).run()
    af.plan.mesh(stored(labels, (7, 16, 20)), "found", chunks=16, shard_bits=1, block=(16, 32, 32)).run(**engine)
    assert len(shards("found")) == 2
    assert shards("found") == shards("expected")


def test_cloudvolume_finds_them_on_the_voxels_of_a_precomputed_volume(many_levels):
    labels = blobs((30, 40, 20)).astype("uint64") * (2**60 + 1)
    options = {"format": "precomputed", "dims": "xyz", "voxel_size": (4, 4, 40), "origin": (100, -8, 3)}
    plan = af.plan.mesh(af.plan.copy(labels, "volume", kind="labels", **options), chunks=16, shard_bits=2, levels=3)
    plan.run()
    volume = cloudvolume.CloudVolume(f"file://{os.path.abspath('volume')}", progress=False)
    for number in np.unique(labels)[1:].tolist():
        found, where = volume.mesh.get(number)[number], np.argwhere(labels == number) + np.array([100, -8, 3])
        bounds = np.array([found.vertices.min(0), found.vertices.max(0)]) / (4, 4, 40)
        assert bounds == pytest.approx(np.array([where.min(0), where.max(0) + 1]), abs=0.6)
        for level in range(3):
            theirs, ours = volume.mesh.get(number, lod=level)[number], plan.output.read(number, level)
            assert len(theirs.faces) == len(ours.faces)
            assert cKDTree(ours.vertices).query(theirs.vertices)[0].max() < 0.01
    assert plan.run().tasks_run == 0
    assert plan.verify().ok


def test_vertices_lie_where_measure_puts_the_voxels():
    labels = np.zeros((1, 9, 12, 14), "uint16")
    labels[0, 2:5, 3:8, 6:13] = 300
    options = {"dims": "tzyx", "voxel_size": (1, 2, 0.5, 0.25), "translation": (0, 10, -20, 30), "origin": (0, 5, 0, 1)}
    source = stored(labels, units=("s", "um", "um", "um"), **options)[:, 1:]
    plan, table = af.plan.mesh(source, "meshes", simplify=1), af.plan.measure(source, "objects.parquet", per="t")
    af.plan.together(plan, table).run()
    centre = [table.output[f"physical_centroid_{name}"][0].as_py() * 1000 for name in "xyz"]
    assert plan.output[300].vertices.mean(0) == pytest.approx(centre, abs=2)


def test_a_region_or_a_mask_closes_the_objects_that_it_cuts():
    labels, mask = blobs((30, 30, 30)), np.zeros((30, 30, 30), bool)
    mask[11:27, 3:16, 8:] = True
    af.plan.mesh(labels * mask, "expected", chunks=8).run()
    af.plan.mesh(labels, "masked", chunks=8, mask=mask).run()
    af.plan.mesh(labels, "region", chunks=8, region=np.s_[11:27, 3:16, 8:]).run()
    assert shards("masked") == shards("region") == shards("expected")


@pytest.mark.on("local", "gcs", "minio")
def test_an_edit_meshes_only_its_objects_again(root, monkeypatch, many_levels):
    labels = blobs((32, 32, 48), 12)
    source, options = stored(labels, 16), {"chunks": 16, "block": 16, "shard_bits": 3, "levels": 2}
    plan = af.plan.mesh(source, root, **options)
    first = plan.run()
    fragments, objects = [], []
    for name, calls in (("fragment", fragments), ("coarser", objects)):
        method = getattr(surfaces.Surfaces, name)
        monkeypatch.setattr(surfaces.Surfaces, name, lambda *given, m=method, c=calls: c.append(1) or m(*given))
    before = dict(plan.output)
    source[...] = edited = np.where(labels == 5, 7, labels)
    report = plan.run()
    nodes = np.argwhere(labels == 5)[:, None] + list(np.ndindex(2, 2, 2))
    assert 0 < len(fragments) <= len(np.unique(nodes.reshape(-1, 3) // 16, axis=0))
    assert len(objects) == 1
    assert report.objects_written <= 2 < first.objects_written
    assert 5 not in plan.output
    expected = af.plan.mesh(edited, "expected", **options)
    expected.run()
    assert plan.output.keys() == expected.output.keys() == before.keys() - {5}
    for number, found in plan.output.items():
        assert all(map(np.array_equal, found, expected.output[number]))


def test_a_rerun_restores_lost_files_even_after_cleaning():
    plan = af.plan.mesh(stored(blobs((20, 20, 20))), "meshes", chunks=16, shard_bits=1)
    plan.run()
    expected = shards("meshes")
    plan.clean()
    assert plan.run().tasks_run == 0
    os.remove("meshes/0.shard")
    os.remove("meshes/info")
    assert len(plan.verify().problems) == 2
    with pytest.warns(UserWarning, match="overwrote 1"):
        plan.run()
    assert shards("meshes") == expected
    assert plan.verify().ok


def test_labels_that_grow_keep_their_shards_and_are_closed_anew():
    labels = blobs((32, 16, 16))
    source = stored(labels[:16], 16)
    af.plan.mesh(source, "meshes", chunks=16, shard_bits=1).run()
    source.resize((32, 16, 16))
    source[16:] = labels[16:]
    af.plan.mesh(source.url, "meshes", chunks=16).run()
    af.plan.mesh(labels, "expected", chunks=16, shard_bits=1).run()
    assert shards("meshes") == shards("expected")


@pytest.mark.long
def test_a_block_with_fragments_for_many_shards_is_read_in_ranges():
    labels = np.zeros((26, 26, 26), "uint32")
    labels[::2, ::2, ::2] = np.arange(1, 13**3 + 1).reshape(13, 13, 13)
    plan = af.plan.mesh(labels, "meshes", shard_bits=9, durable=False)
    assert plan.run().result["objects"] == 13**3
    assert plan.output[14].vertices.mean(0) == pytest.approx([0, 2, 0], abs=0.01)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.ones((4, 4, 4)), {}, "integer labels"),
        (np.ones((4, 4), int), {}, "three axes"),
        (np.ones((2, 4, 4, 4), int), {}, "pick one time and channel"),
        (np.ones((4, 4, 4), int), {"target": None}, "give a folder as the target"),
        (np.ones((4, 4, 4), int), {"simplify": 0}, "simplify"),
        (np.ones((4, 4, 4), int), {"shard_bits": 40}, "over the limit"),
        (np.ones((4, 4, 4), int), {"chunks": 5000}, "smaller chunks="),
        (np.ones((4, 4, 4), int), {"compression": "zstd"}, "writes meshes"),
    ],
)
def test_refusals(labels, options, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.mesh(labels, **{"target": "meshes", **options})
    assert not os.listdir()


def test_negative_labels_fail_with_the_way_out():
    with pytest.raises(af.TaskError, match="holds -3; relabel it"):
        af.plan.mesh(np.full((2, 2, 2), -3), "meshes").run()


@pytest.mark.long
def test_the_command_needs_no_target_for_a_precomputed_volume():
    af.plan.copy(np.ones((4, 4, 4), "uint32"), "volume", format="precomputed", dims="xyz").run()
    assert "1 objects" in python("-m", "arrayflow", "mesh", "volume").stdout
    assert list(shards("volume/mesh")) == ["0.shard"]


def test_other_meshes_are_not_replaced():
    af.plan.copy(blobs((8, 8, 8)), "volume", format="precomputed", dims="xyz", kind="labels").run()
    os.mkdir("volume/theirs")
    with open("volume/theirs/1:0", "w"), open("volume/info", "r+") as file:
        info = json.load(file)
        file.seek(0)
        json.dump(info | {"mesh": "theirs"}, file)
        file.truncate()
    with pytest.raises(af.PlanError, match="already has meshes"):
        af.plan.mesh("volume")
    with pytest.raises(af.ExistsError, match="no arrayflow plan created"):
        af.plan.mesh("volume", "volume/theirs")
    af.plan.mesh("volume", "ours").run()
    with pytest.raises(af.ExistsError, match="shard_bits=0"):
        af.plan.mesh("volume", "ours", shard_bits=1)


def test_a_damaged_shard_is_named():
    plan = af.plan.mesh(blobs((8, 8, 8)), "meshes")
    plan.run()
    os.truncate("meshes/0.shard", 4200)
    with pytest.raises(af.CorruptDataError, match=r"0\.shard is damaged"):
        dict(plan.output)
    assert isinstance(plan.output, meshes.Meshes)
