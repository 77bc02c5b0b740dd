import numpy as np
import pytest
import scipy.ndimage as ndi
import zarr
from ome_zarr_models import open_ome_zarr

import arrayflow as af
from tests.support import assert_same, downsampled, noise, read_by_all, stored

VALUES = noise((2, 8, 20, 24))
LABELS = ndi.label(VALUES[0] >= 200)[0].astype("uint32")


def image(source=VALUES, **options):
    dims, size = "czyx"[-source.ndim :], (1, 2, 1, 1)[-source.ndim :]
    return af.plan.pyramid(source, "i.ome.zarr", levels=3, dims=dims, voxel_size=size, chunks=8, **options)


def check(name, expected):
    group = open_ome_zarr(zarr.open_group("i.ome.zarr", mode="r"))
    assert name in getattr(group.labels.attributes, "ome", group.labels.attributes).labels
    assert type(open_ome_zarr(zarr.open_group(f"i.ome.zarr/labels/{name}", mode="r"))).__name__ == "ImageLabel"
    for level, factors in enumerate([(1, 1, 2, 2), (1, 2, 2, 2), (1, 1, 1, 1)]):
        assert_same(read_by_all(f"i.ome.zarr/labels/{name}/{level}"), expected)
        ours, theirs = (af.open(f"i.ome.zarr{path}", level=level) for path in (f"/labels/{name}", ""))
        assert (ours.voxel_size, ours.translation, ours.kind) == (theirs.voxel_size, theirs.translation, "labels")
        expected = downsampled(expected, factors[-expected.ndim :], "mode")[0]


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_labels_get_the_images_axes_and_levels(format):
    made = image(format=format)
    plan = af.plan.overlay(af.plan.segment(VALUES[0], "l.zarr", threshold=200), made, name="cells")
    plan.run()
    af.plan.pyramid(stored(LABELS.T, dims="xyz"), "i.ome.zarr/labels/more").run()
    assert plan.run().tasks_run == 0
    check("cells", LABELS[None])
    check("more", LABELS[None])


def test_a_builder_of_labels_can_write_there_itself():
    image(VALUES[0]).run()
    plan = af.plan.segment("i.ome.zarr", "i.ome.zarr/labels/cells", threshold=200)
    assert plan.run().result == {"objects": LABELS.max()}
    check("cells", LABELS)
    af.plan.relabel("i.ome.zarr/labels/cells", "i.ome.zarr/labels/cells", mapping={1: 2}).run()
    check("cells", np.where(LABELS == 1, 2, LABELS))


def test_what_cannot_be_overlaid_is_refused():
    for labels, around, name, message in [
        (LABELS / 2, image(), "a", "integer labels"),
        (LABELS, image(), "../0", "cannot name"),
        (LABELS, stored(LABELS).url, "a", "OME-Zarr image"),
        (LABELS[None, None], image(), "a", "more axes"),
    ]:
        with pytest.raises(af.PlanError, match=message):
            af.plan.overlay(labels, around, name=name)
    with pytest.raises(af.PlanError, match="no image yet"):
        af.plan.segment(LABELS, "i.ome.zarr/labels/early")


@pytest.mark.parametrize("key", [np.s_[5:6], np.s_[::-1]])
def test_labels_of_a_part_or_a_mirror_image_keep_their_place(key):
    image(VALUES[0]).run()
    part = af.open("i.ome.zarr")[key]
    af.plan.segment(part, "i.ome.zarr/labels/one").run()
    af.plan.overlay(af.plan.segment(part, "l.zarr"), "i.ome.zarr", name="two").run()
    for name in ("one", "two"):
        labels = af.open(f"i.ome.zarr/labels/{name}")
        assert (labels.origin, labels.voxel_size, labels.translation) == (
            part.origin,
            part.voxel_size,
            part.translation,
        )
