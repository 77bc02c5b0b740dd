"""CloudVolume compresses the chunk files that it writes to a disk, and adds a suffix to their names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from arrayflow.errors import ConflictError, CorruptDataError
from arrayflow.formats.bytecodecs import ByteCodec, Bzip2, Deflate, Xz, Zstd
from arrayflow.stores import ABSENT, NOTHING, Buffer, Entry, Store, Version

_CODECS: dict[str, ByteCodec | None] = {
    ".gz": Deflate(6, gzip=True),
    ".zstd": Zstd(3, checksum=False),
    ".xz": Xz(6),
    ".bz2": Bzip2(9),
    ".br": None,
}


class SuffixedStore(Store):
    """Shows such a file under the plain name, inflated, with the suffix in its version. Writes keep its form."""

    def __init__(self, store: Store, limit: int) -> None:
        self._store, self._limit = store, limit
        self.url, self.durable, self.conditional, self.lists = store.url, store.durable, store.conditional, store.lists
        self.deletes_conditionally, self.versions_repeat = store.deletes_conditionally, store.versions_repeat
        self.read_concurrency, self.write_concurrency = store.read_concurrency, store.write_concurrency
        # On a disk, .gz hides a plain file, as it does for CloudVolume. Elsewhere each look is a request.
        self._suffixes = (".gz", "", *list(_CODECS)[1:]) if store.read_concurrency == 1 else ("", ".gz")

    def get(self, key: str, span: slice | None = None) -> Entry:
        for suffix in self._suffixes:
            if (entry := self._store.get(key + suffix)).version:
                entry = self._inflated(key, suffix, entry)
                return entry if span is None else entry._replace(data=entry.data[span])
        return NOTHING

    def get_each(self, keys: Sequence[str], usual: int) -> Iterator[tuple[Version, Buffer]]:
        if self.read_concurrency > 1 or any(self._store.versions(f"{key}.gz" for key in keys).values()):
            return super().get_each(keys, usual)
        found = zip(keys, self._store.get_each(keys, usual), strict=True)
        return (plain if plain[0] else self._whole(key) for key, plain in found)

    def head(self, key: str) -> Entry:
        for suffix in self._suffixes:
            if (entry := self._store.head(key + suffix)).version:
                return entry._replace(version=_marked(suffix, entry.version))
        return NOTHING

    @contextmanager
    def editing(self, key: str) -> Iterator[Entry]:
        for suffix in self._suffixes:
            with self._store.editing(key + suffix) as entry:
                if entry.version:
                    yield self._inflated(key, suffix, entry)
                    return
        yield NOTHING

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        found = dict.fromkeys(keys, ABSENT)
        for suffix in self._suffixes:
            present = self._store.versions([key + suffix for key, version in found.items() if not version])
            found |= {key.removesuffix(suffix): _marked(suffix, version) for key, version in present.items() if version}
        return found

    def put(self, key: str, data: Buffer, *, expect: Version, tag: str | None = None) -> Version:
        suffix, expect = _unmarked(expect)
        data = self._codec(key, suffix).encode(data) if suffix else data
        return _marked(suffix, self._store.put(key + suffix, data, expect=expect, tag=tag))

    def create(self, objects: Iterable[tuple[str, Buffer]]) -> dict[str, Version]:
        return self._store.create(objects)

    def delete(self, key: str, *, expect: Version) -> None:
        suffix, version = _unmarked(expect)
        # The files that it hides go first, or one of them would take its place.
        for other in self._suffixes[: self._suffixes.index(suffix) : -1]:
            if hidden := self._store.head(key + other).version:
                if self.head(key).version != expect:
                    raise ConflictError(f"{self.locate(key)} was changed by another writer")
                self._store.delete(key + other, expect=hidden)
        self._store.delete(key + suffix, expect=version)

    @contextmanager
    def batch(self) -> Iterator[Store]:
        with self._store.batch() as batched:
            yield SuffixedStore(batched, self._limit)

    def walk(self, folder: str = "") -> Iterator[tuple[str, Version]]:
        return self._store.walk(folder)

    def names(self, folder: str = "") -> list[str]:
        return self._store.names(folder)

    def clear(self, folder: str = "") -> None:
        self._store.clear(folder)

    def child(self, path: str, *, durable: bool | None = None) -> Store:
        return self._store.child(path, durable=durable)

    def parent(self) -> Store | None:
        return self._store.parent()

    def _codec(self, key: str, suffix: str) -> ByteCodec:
        if codec := _CODECS[suffix]:
            return codec
        raise CorruptDataError(f"{self.locate(key + suffix)} is compressed with brotli; have CloudVolume use gzip")

    def _inflated(self, key: str, suffix: str, entry: Entry) -> Entry:
        if not suffix:
            return entry
        codec = self._codec(key, suffix)
        try:
            data = bytes(codec.decode(entry.data, self._limit, None))
        except Exception as error:
            raise CorruptDataError(f"{self.locate(key + suffix)} does not decode ({error}); restore it") from error
        return Entry(_marked(suffix, entry.version), len(data), entry.tag, data)


def _marked(suffix: str, version: Version) -> Version:
    # A store's versions may be of a subclass of str that has its own rule for equality.
    return type(version)(f"{suffix} {version}") if suffix else version


def _unmarked(version: Version) -> tuple[str, Version]:
    suffix, _, rest = version.partition(" ")
    return (suffix, rest) if suffix in _CODECS else ("", version)
