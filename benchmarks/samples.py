"""A shuffled epoch of JPEG images, beside litdata: from disk, and from the tests' GCS server with 50 ms of latency."""

from __future__ import annotations

import argparse
import asyncio
import io
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import imagecodecs
import numpy as np
import requests
from PIL import Image

from arrayflow import samples
from arrayflow.stores import ABSENT, open_store
from arrayflow.stores.concurrency import cores, for_each
from benchmarks import measuring, volume
from benchmarks.scaling import heading, row
from tests.servers import BUCKET, OFFLINE, Gcs, Server

SIDE, BATCH, CLASSES, LATENCY = 128, 256, 100, 0.05
_servers: list[Server] = []


def pictures(count: int) -> Iterator[dict[str, Any]]:
    """Crops of the FlyEM volume, with three slices for colours. The label is the row."""
    values, rng = volume.load(str(volume.FLYEM / "slices"), (250, 250, 250)), np.random.default_rng(0)
    for label, (z, y, x) in enumerate(rng.integers(0, (247, 250 - SIDE, 250 - SIDE), (count, 3))):
        crop = values[z : z + 3, y : y + SIDE, x : x + SIDE].transpose(1, 2, 0)
        Image.fromarray(np.ascontiguousarray(crop)).save(file := io.BytesIO(), "JPEG", quality=85)
        yield {"image": file.getvalue(), "label": label}


def store_both(folder: str, count: int) -> None:
    from litdata.streaming import Cache

    table = samples.create(f"{folder}/arrayflow", {"image": "image", "label": "class_label"}, durable=False)
    peers = {size: Cache(f"{folder}/litdata-{size}", chunk_bytes=size) for size in ("8MB", "64MB")}
    for number, picture in enumerate(pictures(count)):
        table.append(picture)
        for peer in peers.values():
            peer[number] = picture
    table.commit()
    for peer in peers.values():
        peer.done()
        peer.merge()


def ours(url: str, options: dict[str, Any] | None, seed: int) -> Any:
    from torch.utils.data import DataLoader

    stream = samples.open(url, storage_options=options).stream(shuffle=True, seed=seed, batch=BATCH)
    return DataLoader(stream, batch_size=None, num_workers=cores())


def theirs(url: str, options: dict[str, Any] | None, seed: int) -> Any:
    import litdata
    from litdata.streaming import downloader

    class FromTheServer(downloader.Downloader):  # type: ignore[misc]
        """litdata's own for GCS cannot be pointed at another host."""

        def download_file(self, remote: str, local: str) -> None:
            if not os.path.exists(local):
                name = quote(remote.removeprefix(f"gs://{BUCKET}/"), safe="")
                reply = requests.get(
                    f"{(options or {})['endpoint_url']}/download/storage/v1/b/{BUCKET}/o/{name}?alt=media"
                )
                reply.raise_for_status()
                Path(temporary := self._temp_download_path(local)).write_bytes(reply.content)
                self._publish_file(temporary, local)

        async def adownload_file(self, remote: str, local: str) -> None:
            await asyncio.to_thread(self.download_file, remote, local)

    def decoded(item: dict[str, Any]) -> dict[str, Any]:
        return {"image": imagecodecs.jpeg8_decode(item["image"]), "label": item["label"]}

    downloader.register_downloader("gs://", FromTheServer, overwrite=True)
    cache = {"cache_dir": "cache", "max_pre_download": 8} if options else {}
    dataset = litdata.StreamingDataset(url, shuffle=True, seed=seed, drop_last=False, transform=decoded, **cache)
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=cores())


def epoch(folder: str, url: str, options: dict[str, Any] | None, seed: int) -> tuple[float, list[int], int]:
    """The seconds, the order, and a sum to compare."""
    import litdata  # noqa: F401

    multiprocessing.set_start_method("fork", force=True)  # as in any script on Linux
    os.chdir(folder)
    shutil.rmtree("cache", ignore_errors=True)
    measuring.warm(2**31)
    started, order, total = time.perf_counter(), [], 0
    for batch in (ours if url.endswith("arrayflow") else theirs)(url, options, seed):
        order += batch["label"].tolist()
        total += int(batch["image"][:, ::32, ::32].sum())
    return time.perf_counter() - started, order, total


def quality(order: list[int]) -> str:
    """If the table were sorted into classes: how many of them a batch has."""
    classes = np.array(order) * CLASSES // len(order)
    return f"{np.mean([len(set(classes[at : at + BATCH])) for at in range(0, len(order) - BATCH + 1, BATCH)]):.1f}"


def _serve(folder: str) -> dict[str, Any]:
    _servers.append(server := Server(Gcs()).__enter__())
    bucket, local = open_store(f"gs://{BUCKET}", options=server.options), open_store(folder)
    for_each(lambda found: bucket.put(found[0], local.get(found[0]).data, expect=ABSENT), list(local.walk()), 2)
    server.reset()
    server.latency = LATENCY
    return dict(server.options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.samples", description=__doc__)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=3)
    args, is_met = parser.parse_args(), True
    os.environ.update(OFFLINE)
    with tempfile.TemporaryDirectory(dir=".", prefix="bench-") as relative, measuring.new_process() as server:
        store_both(folder := os.path.abspath(relative), args.images)
        tools, totals = sorted(os.listdir(folder)), set()
        heading("From", "Tool", "An epoch", "Classes in a batch")
        for place, options in ((folder, None), (f"gs://{BUCKET}", server.submit(_serve, folder).result())):
            seconds, orders = {tool: list[float]() for tool in tools}, {}
            for seed in range(args.repeats):
                for tool in tools:
                    with measuring.new_process() as process:
                        taken, orders[tool], total = process.submit(
                            epoch, folder, f"{place}/{tool}", options, seed
                        ).result()
                    seconds[tool].append(taken)
                    totals.add(total)
                    if sorted(orders[tool]) != list(range(args.images)) or len(totals) > 1:
                        raise SystemExit(f"{tool} did not give each image once, with the others' values")
            for tool, times in seconds.items():
                spread = f"{statistics.median(times):.1f} s ({min(times):.1f}-{max(times):.1f})"
                row("the server" if options else "disk", tool, spread, quality(orders[tool]))
            is_met &= min(tools, key=lambda tool: statistics.median(seconds[tool])) == "arrayflow"
    perfect = np.random.default_rng(0).permutation(args.images).tolist()
    print(f"\nA perfect shuffle has {quality(perfect)} classes in a batch.")
    sys.exit(0 if is_met else "goal missed")


if __name__ == "__main__":
    main()
