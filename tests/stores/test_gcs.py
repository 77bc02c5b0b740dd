"""The habits of Cloud Storage: a cache in front of public objects, Content-Encoding, and checksums."""

import gzip
import io
import math
import re
import zlib
from pathlib import Path
from urllib.request import urlopen

import brotli
import numpy as np
import pytest
import tifffile

import arrayflow as af
from arrayflow.stores import ABSENT, http, inflating, open_store
from tests.servers import BUCKET, Server, Web
from tests.servers.cache import Cache
from tests.support import assert_same, counting, downsampled, noise, stored

pytestmark = pytest.mark.on("gcs")
GZIP = {"contentEncoding": "gzip"}


def name_of(place, key):
    return f"{place.url.removeprefix(f'gs://{BUCKET}/')}/{key}"


def upload(place, key, data, fields=None):
    """Store an object as another tool would."""
    return place.server.backend.store(name_of(place, key), data, fields)


def blob(place, key):
    return place.server.backend.blobs[name_of(place, key)]


@pytest.fixture(params=[True, False], ids=["ranges of the stream", "ranges ignored"])
def gzip_ranges(request, place, monkeypatch):
    monkeypatch.setattr(place.server.backend, "gzip_ranges", request.param)


def test_the_test_server_repeats_its_reply_to_a_url(place):
    url, seen = f"{place.server.url}/download/storage/v1/b/{BUCKET}/o/{name_of(place, 'k')}?alt=media", []
    for data in (b"1", b"2"):
        upload(place, "k", data)
        with urlopen(url) as reply:
            seen.append(reply.read())
    assert seen == [b"1", b"1"]


def test_reads_stats_and_listings_get_past_the_cache(place):
    store, cache = open_store(place.url), place.server.backend.cache
    cacheable, hits, version = cache.cacheable, cache.hits, ABSENT
    for data in (b"1", b"22"):
        version = store.put("k", data, expect=version)
        assert (store.get("k").data, store.get("k", slice(1)).data) == (data, data[:1])
        assert (store.head("k").version, dict(store.walk())) == (version, {"k": version})
    assert (cache.cacheable - cacheable, cache.hits - hits) == (8, 0)


def test_a_first_precomputed_pyramid_is_built_behind_the_cache(place, brief_retries):
    values = noise((8, 8, 8))
    af.plan.pyramid(values, place.url, format="precomputed", levels=3, chunks=4).run()
    assert_same(af.open(place.url, level=1)[..., 0].read(), downsampled(values, (2, 2, 2), "mean")[0])


class PublicBucket(Web):
    """Plain URLs of Cloud Storage. A signed one is refused if anything has been added to its query."""

    def __init__(self):
        super().__init__(".", admit=lambda request: "X-Goog-Signature" not in request.query or len(request.query) == 1)
        self.cache = Cache()

    def answer(self, request):
        return self.cache.answer(request, super().answer)


def test_plain_urls_get_past_the_cache_and_signed_ones_are_left_alone(monkeypatch):
    monkeypatch.setattr(http, "_GCS_HOST", re.compile(r"127\.0\.0\.1"), raising=False)
    with Server(PublicBucket()) as server:
        for data in (b"1", b"22"):
            Path("k").write_bytes(data)
            for query in ("", "?userProject=lab"):
                store = open_store(f"{server.url}/k{query}")
                assert (store.get("").data, store.head("").size) == (data, len(data))
        assert open_store(f"{server.url}/k?X-Goog-Signature=abc").get("").data == b"22"


def test_only_the_hosts_of_gcs_get_another_query():
    hosts = ["storage.googleapis.com", "my.lab.storage.googleapis.com", "storage.googleapis.com.example", "example"]
    assert [bool(http._GCS_HOST.fullmatch(host)) for host in hosts] == [True, True, False, False]


def test_a_gzip_encoded_chunk_travels_compressed_and_stays_so(place):
    values = np.ones((2, 2**16), "uint8")
    array = stored(values, (1, 2**16), place.url, compression=None)
    upload(place, "c/0/0", gzip.compress(values[0].tobytes()), GZIP)
    place.server.reset()
    assert_same(array[0].read(), values[0])
    for part, value in ((np.s_[:, :5], 2), (np.s_[:], 3)):  # The first is merged, and the second replaces it whole.
        array[part] = values[part] = value
        assert [blob(place, key).fields.get("contentEncoding") for key in ("c/0/0", "c/1/0")] == ["gzip", None]
        assert gzip.decompress(blob(place, "c/0/0").data) == values[0].tobytes()
    assert sum(request.sent + len(request.body) for request in place.server.requests(name="c/0/0")) < 10_000


def test_the_size_and_ranges_of_an_encoded_object_are_those_of_its_content(place, gzip_ranges):
    store = open_store(place.url)
    for number, span in enumerate([slice(2, 5), slice(-4, None), slice(900, 950), slice(5000, 5001), slice(3, 3)]):
        for data in (b"0123456789" * 100, b"9876543210" * 101):
            # It has two members, so the size at the end of the stream is not the whole size.
            made = upload(place, f"{number}", gzip.compress(data[:7]) + gzip.compress(data[7:]), GZIP)
            assert store.get(f"{number}", span) == (str(made.generation), len(data), None, data[span])
            assert store.head(f"{number}").size == len(data)
    upload(place, "0", b"plain again")
    assert (store.get("0", slice(5)).data, store.head("0").size) == (b"plain", 11)


def test_versions_of_encoded_objects_take_no_download(place):
    made = upload(place, "k", gzip.compress(b"x"), GZIP)
    store = open_store(place.url)
    assert store.versions(["k"]) == dict(store.walk("k")) == {"k": str(made.generation)}
    assert place.server.requests("read") == []


def test_a_gzip_encoded_tiff_is_downloaded_once(place, gzip_ranges):
    values, file = noise((4, 256, 256), few=True), io.BytesIO()
    tifffile.imwrite(file, values, tile=(64, 64), photometric="minisblack")
    made = upload(place, "a.tif", gzip.compress(file.getvalue()), GZIP)
    array = af.open(f"{place.url}/a.tif")
    assert_same(array[1, 70:90].read(), values[1, 70:90])
    assert_same(array.read(), values)
    assert sum(request.sent for request in place.server.requests("read", r"\.tif$")) == len(made.data)


@pytest.mark.parametrize(("encoding", "encode"), [("br", brotli.compress), ("deflate", zlib.compress), ("none", bytes)])
def test_other_encodings_are_read(place, encoding, encode):
    upload(place, "k", encode(b"0123456789"), {"contentEncoding": encoding})
    store = open_store(place.url)
    assert (store.get("k", slice(2, 5)).data, store.get("k").data, store.head("k").size) == (b"234", b"0123456789", 10)


def test_inflating_has_a_limit(place, monkeypatch):
    monkeypatch.setattr(inflating, "MOST_BYTES", 1000)
    upload(place, "k", gzip.compress(bytes(1001)), GZIP)
    with pytest.raises(af.ConfigError, match="inflates to over 1,000 bytes"):
        open_store(place.url).get("k")


def test_the_oldest_copies_make_room(place, monkeypatch):
    monkeypatch.setattr(inflating, "KEPT_BYTES", 100)
    store = open_store(place.url)
    for key in "abc":
        upload(place, key, gzip.compress(bytes(100)), GZIP)
    assert [store.head(key).size for key in "abcbca"] == [100] * 6
    assert "".join(request.name[-1] for request in place.server.requests("read")) == "abca"


@pytest.mark.parametrize("damaged", [b"\1\2", gzip.compress(b"\1\2")[:-8]], ids=["not gzip", "cut off"])
def test_a_chunk_that_does_not_inflate_is_an_error_and_can_be_replaced(place, damaged):
    array = stored(counting(2, dtype="uint8"), 2, place.url, compression=None)
    upload(place, "c/0", damaged, GZIP)
    with pytest.raises(af.CorruptDataError, match="does not inflate"):
        array.read()
    array[...] = 7
    assert array.read().tolist() == [7, 7]


@pytest.mark.parametrize("action", ["read", "write"])
def test_a_flipped_byte_is_noticed_and_the_request_is_sent_again(place, action):
    place.server.inject("flip", action, "/c/", times=3)
    array = stored(counting(4), 4, place.url, compression=None)
    assert_same(array.read(), counting(4))
    assert place.server.faults == ["flip"] * 3


@pytest.mark.parametrize("action", ["read", "write"])
def test_bytes_that_are_always_damaged_are_an_error(place, action, brief_retries):
    place.server.inject("flip", action, "/c/", times=math.inf)
    with pytest.raises(af.StoreError, match=f"(?i)cannot {action} .*/c/0: the bytes were damaged.*crc32c"):
        stored(counting(4), 4, place.url, compression=None).read()


def test_a_flipped_byte_in_a_gzip_stream_is_not_called_corruption(place):
    upload(place, "k", gzip.compress(b"0123456789"), GZIP)
    place.server.inject("flip")
    assert (open_store(place.url).get("k").data, place.server.faults) == (b"0123456789", ["flip"])


def test_the_test_server_flips_only_what_a_checksum_covers(place):
    upload(place, "k", b"0123456789")
    store, place.server.choose = open_store(place.url), lambda _: "flip"
    assert (store.get("k", slice(2, 5)).data, store.head("k").size, store.names()) == (b"234", 10, ["k"])
    assert (store.get("absent").version, place.server.faults) == (ABSENT, [])


def test_a_plain_url_is_checked_against_its_hash():
    Path("k").write_bytes(b"123456789")
    with Server(Web(".")) as server:
        # CRC-32C's published check value, 0xE3069283, is that of these nine digits.
        for body in (b"123456780", b"123456789"):
            server.inject(lambda _, body=body: (200, {"x-goog-hash": "crc32c=4waSgw==, md5=x"}, body))
        assert (open_store(server.url).get("k").data, len(server.log)) == (b"123456789", 2)


def test_the_project_that_pays_is_named_in_every_request(place):
    store = open_store(place.url, options={"requester_pays": "payer"})
    store.put("k", b"x", expect=ABSENT)
    store.delete("k", expect=store.get("k").version)
    assert store.names() == []
    assert {request.query["userProject"] for request in place.server.log} == {"payer"}
