import io
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
import zlib
from html.parser import HTMLParser

import neuroglancer
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import arrayflow as af
from arrayflow.viewing import slices
from tests.datasets import OSTIA, ostia
from tests.servers import Server, Web
from tests.support import counting, downsampled, missing, noise, stored

EVIL = "<img src=x onerror=alert(1)>$x$"
LEFT, TOP = 8, 20  # where the first slice starts


def test_a_preview_has_the_three_slices_through_the_point():
    values = 255 * noise((16, 24, 32), "bool").astype("u1")
    picture = np.asarray(
        af.preview(stored(values.T, 8, dims="xyz"), at={"z": 3, "y": 4, "x": -1}, size=32, path="a.png")
    )[..., 0]
    np.testing.assert_array_equal(picture[TOP : TOP + 24, LEFT : LEFT + 32], values[3])
    np.testing.assert_array_equal(picture[TOP + 50 : TOP + 66, LEFT : LEFT + 32], values[:, 4])
    np.testing.assert_array_equal(picture[TOP : TOP + 24, LEFT + 40 : LEFT + 56], values[:, :, -1].T)
    np.testing.assert_array_equal(np.asarray(Image.open("a.png"))[..., 0], picture)


def test_labels_are_in_colour_and_missing_values_stand_out():
    labels = np.array([[0, 1], [2**63 + 1, 2**63 + 2]], "u8").repeat(16, 0).repeat(16, 1)
    for sources in ([], [stored(np.ones((8, 8)))]):
        picture = af.preview(*sources, stored(labels, kind="labels"), size=32)
        colours = [picture.getpixel((LEFT + x, TOP + y)) for y in (8, 24) for x in (8, 24)]
        assert ([len(set(colour)) > 1 for colour in colours], len(set(colours))) == ([False, True, True, True], 4)
    sea = np.asarray(af.preview(f"{OSTIA}/surface_temperature", size=432))[TOP : TOP + 18, LEFT : LEFT + 432]
    np.testing.assert_array_equal(sea[..., 0] != sea[..., 1], ostia().surface_temperature[0].isnull())


@pytest.mark.on("gcs")
def test_a_preview_reads_little_of_a_large_array(place, monkeypatch):
    af.plan.pyramid(noise((256, 256)), f"{place.url}/p.zarr", levels=3, chunks=32).run()
    place.server.reset()
    af.preview(f"{place.url}/p.zarr", size=64)
    assert {each.name.split("/")[2] for each in place.server.requests("read", "/c/")} == {"2"}
    place.server.reset()
    monkeypatch.setattr(slices, "MOST_READ", 4096)
    af.preview(f"{place.url}/p.zarr/0", size=16)
    assert len(place.server.requests("read", "/c/")) == 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"at": (9, 0)}, "outside"), ({"size": 10**6}, "out of range"), ({"path": "no/a.png"}, "cannot save")],
)
def test_a_wrong_preview_is_refused(keywords, message):
    with pytest.raises(af.ConfigError, match=message):
        af.preview(stored(counting(4, 4)), **keywords)


@pytest.fixture
def _own_server():
    yield
    neuroglancer.stop()


@pytest.mark.usefixtures("_own_server")
def test_the_viewer_serves_stored_levels_on_loopback():
    values = noise((16, 16, 16))
    af.plan.pyramid(values, "p.zarr", levels=2, method="max", voxel_size=4, units="nm").run()
    viewer = af.view("p.zarr")
    assert viewer.get_viewer_url().startswith("http://127.0.0.1:")
    (token,) = viewer.volume_manager.volumes
    root = viewer.get_viewer_url().partition("/v/")[0]
    with urllib.request.urlopen(f"{root}/neuroglancer/npz/{viewer.token}.{token}/2,2,2/0,0,1/8,8,8") as reply:
        found = np.load(io.BytesIO(zlib.decompress(reply.read())))
    np.testing.assert_array_equal(found, downsampled(values, (2, 2, 2), "max")[0][:, :, 1:])


@pytest.mark.usefixtures("_own_server")
def test_the_viewer_starts_in_the_middle_of_the_first_array():
    first = stored(np.zeros((8, 16, 32)), dims="zyx", origin=(0, 100, -40), voxel_size=(2, 4, 4))
    state = af.view(first, stored(np.zeros((2, 2, 2)), dims="zyx")).state
    assert dict(zip(state.dimensions.names, state.position, strict=True)) == {"z": 4.5, "y": 108.5, "x": -23.5}


def screenshot(viewer, tmp_path):
    browser = shutil.which("chromium") or missing("chromium is not on PATH")
    flags = "--headless --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-sync --use-angle=swiftshader --enable-unsafe-swiftshader --window-size=600,600"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    replies, taken = [], threading.Event()
    for attempt in range(3):  # On a busy machine, a new browser now and then never answers.
        with subprocess.Popen([*command, f"--user-data-dir={tmp_path}/{attempt}", viewer.get_viewer_url()]) as process:
            viewer.async_screenshot(lambda reply: (replies.append(reply), taken.set()))
            taken.wait(60)
            process.terminate()
        if replies:
            break
    return replies[0].screenshot.image_pixels[..., :3].astype(int)


@pytest.mark.long
@pytest.mark.usefixtures("_own_server")
def test_chromium_shows_the_image_and_its_labels_in_their_places(tmp_path):
    image, labels = np.zeros((8, 64, 64), "f8"), np.zeros((8, 16, 16), "i8")
    image[:, :32, :32], labels[...] = 1, 7
    viewer = af.view(stored(image), stored(labels, kind="labels", origin=(0, 40, 40)))
    with viewer.txn() as state:
        state.layout, state.show_scale_bar, state.show_default_annotations = "xy", False, False
    pixels = screenshot(viewer, tmp_path)
    y, x = (n // 2 for n in pixels.shape[:2])
    assert (pixels[y - 80, x - 80].tolist(), pixels[y - 80, x + 80].tolist()) == ([255] * 3, [0] * 3)
    assert np.ptp(pixels[y + 80, x + 80]) > 20


class OpenWeb(Web):
    """Lets a page from another port read its files."""

    def answer(self, request):
        status, headers, data = super().answer(request)
        return status, {**headers, "Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "*"}, data


def meshed(format):
    """An L-shaped object, and the sources that show it."""
    labels = np.zeros((24, 40, 56), "uint32")
    labels[4:20, 4:14, 6:50] = labels[4:20, 4:36, 6:16] = 9
    options = {"kind": "labels", "units": "nm", "voxel_size": 8, "origin": (3, 50, 7), "dims": "zyx"}
    if format == "zarr3":
        af.plan.mesh(stored(labels, url="labels", **options), "meshes", simplify=1).run()
        return "labels", "meshes"
    af.plan.mesh(af.plan.copy(labels.T, "labels", **options | {"dims": "xyz"}, format=format), chunks=16).run()
    return ("labels",)


@pytest.mark.long
@pytest.mark.usefixtures("_own_server")
@pytest.mark.parametrize("way", ["zarr3", "precomputed", "by Neuroglancer's own reader"])
def test_chromium_shows_a_mesh_where_its_labels_are(way, tmp_path):
    sources = meshed("zarr3" if way == "zarr3" else "precomputed")
    with Server(OpenWeb(tmp_path)) as server:
        viewer = af.view(*sources)
        with viewer.txn() as state:
            if way.startswith("by"):
                state.layers[0].source = f"precomputed://{server.url}/labels"
            state.show_scale_bar = state.show_default_annotations = state.show_slices = False
            state.cross_section_background_color, state.cross_section_scale, state.projection_scale = "#000", 0.2, 80
        found = []
        for layout in ("xy", "3d"):
            with viewer.txn() as state:
                state.layout = neuroglancer.DataPanelLayout({"type": layout, "orthographicProjection": True})
            shown = np.ptp(screenshot(viewer, tmp_path / layout), axis=2) > 20
            where = np.argwhere(shown) - np.array(shown.shape) / 2
            found.append(np.array([where.min(0), where.max(0), where.mean(0)]) / np.ptp(where[:, 1]) * 44)
    assert found[1] == pytest.approx(found[0], abs=0.45)  # in voxels


@pytest.mark.usefixtures("_own_server")
def test_the_viewer_serves_stored_meshes():
    viewer = af.view(*meshed("zarr3"))
    assert list(viewer.state.layers[0].segments) == [9]
    (token,) = viewer.volume_manager.volumes
    root = viewer.get_viewer_url().partition("/v/")[0]
    with urllib.request.urlopen(f"{root}/neuroglancer/mesh/{viewer.token}.{token}/9") as reply:
        data = reply.read()
    vertices = np.frombuffer(data, "<f4", 3 * int.from_bytes(data[:4], "little"), 4).reshape(-1, 3)
    assert np.rint(np.array([vertices.min(0), vertices.max(0)]) / 8e-9).tolist() == [[4, 4, 6], [20, 36, 50]]
    with pytest.raises(af.ConfigError, match="name the labels first"):
        af.view("meshes")


@pytest.mark.long
def test_the_command_prints_a_link_and_ends_with_ctrl_c():
    command = [sys.executable, "-m", "arrayflow", "view", stored(counting(4, 4)).url]
    # A shell has its background jobs ignore Ctrl-C, and their children inherit that.
    listening = "import signal, runpy; signal.signal(signal.SIGINT, signal.default_int_handler); "
    command[1:3] = "-c", listening + "runpy.run_module('arrayflow', run_name='__main__')"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with urllib.request.urlopen(process.stdout.readline().strip()) as page:
                assert b"Neuroglancer" in page.read()
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def parsed(value):
    """The tags and the text of what a notebook shows."""
    tags, text, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(value._repr_html_())
    return tags, text


def test_users_text_stays_text_in_html():
    array = stored(counting(4, 4), 2, f"{EVIL}.zarr", dims=(EVIL, "x"), units=EVIL, attrs={EVIL: EVIL})
    labels = af.plan.segment(array, f"{EVIL}-labels.zarr")
    dataset = af.plan.copy(xr.Dataset({EVIL: (EVIL + "2", [1])}), "b.zarr")
    for value in (array, labels, labels.run(), dataset):
        tags, text = parsed(value)
        assert "img" not in tags
        assert EVIL in "".join(text)


def test_a_plans_map_has_the_state_of_each_block():
    source = stored(counting(4, 6), 2)
    plan = af.plan.copy(source, "b.zarr")
    af.plan.copy(source, "b.zarr", region=[(0, 2), None]).run()
    source[0, 5] = 0
    states = dict(re.findall(r"^(\[.*\]) (\w+)$", "\n".join(parsed(plan)[1]), re.MULTILINE))
    expected = {f"[{y}:{y + 2}, {x}:{x + 2}]": "missing" if y else "done" for y in (0, 2) for x in (0, 2, 4)}
    assert states == expected | {"[0:2, 4:6]": "stale"}
    huge = af.plan.pyramid(af.create("h.zarr", (5000, 350_000, 500_000), dtype="u1", chunks=(16, 128, 128)), "p.zarr")
    assert "a sample of" in huge._repr_html_()
    assert len(huge._repr_html_()) < 200_000


def test_a_preview_never_replaces_its_source():
    Image.fromarray(counting(4, 4, dtype="u1")).save("scan.png")
    with pytest.raises(af.ConfigError, match="save it elsewhere"):
        af.preview("scan.png", path="./scan.png")
    assert af.open("scan.png").shape == (4, 4)
