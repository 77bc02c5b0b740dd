"""Checkpoints of a model that many hosts write together, while training goes on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from arrayflow.array.commit import require_conditions
from arrayflow.checkpoint import pending, restoring, snapshots
from arrayflow.checkpoint.folder import Folder
from arrayflow.checkpoint.leaves import Shard
from arrayflow.checkpoint.pending import Pending
from arrayflow.checkpoint.saving import Host, Leader
from arrayflow.errors import ConfigError
from arrayflow.formats.compression import parse_compression
from arrayflow.geometry.axes import real_numbers, whole_numbers
from arrayflow.stores import Location, open_store

__all__ = ["Pending", "Shard", "restore", "save", "steps"]

_MOST_HOSTS = 2**16


def save(
    url: Location,
    tree: Any,
    step: int,
    *,
    keep: int | None = None,
    rank: int | None = None,
    world: int | None = None,
    timeout: float = 600,
    attempt: str | int | None = None,
    compression: str | Mapping[str, Any] | None = "zstd",
    durable: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Pending:
    """Copy a tree of arrays, and write the copy in the background as one step of a checkpoint.

    The step appears once every rank has written its part. This call first waits for this rank's last save to the same
    place, and raises that save's failure if nobody has seen it yet.

    Args:
        url: The path or URL of the folder that holds all steps.
        tree: Dicts, lists and tuples of plain values, `Shard`s, and arrays of NumPy, JAX or PyTorch.
        step: The number of this step, from 0 up. A step that is published is never replaced.
        keep: Once this step is published, keep only this many of the steps up to and including it. By default all are
            kept.
        rank, world: This host's number, counted from 0, and how many hosts there are. By default there is one host, or
            JAX's processes if an array spans them.
        timeout: How many seconds to wait for the other ranks to begin, and again for them to finish.
        attempt: A value that is the same on all ranks and new at each restart of the job, such as its restart count. It
            keeps out the ranks of an earlier start that are still alive.
        compression: "zstd", "gzip", "blosc" or None, spelled as for `af.create`.
        durable: Whether local files are synced. If not, a power cut can damage a step that was published.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        A `Pending` save, whose `result()` waits until the step is published. The caller may change the tree at once.

    Example:
        >>> model = {"weights": np.ones((2, 3)), "rate": 0.1}
        >>> for step in (100, 200, 300):
        ...     pending = af.checkpoint.save("run", model, step, keep=2)
        >>> pending.result()
        >>> af.checkpoint.steps("run")
        [200, 300]
    """
    (step,) = whole_numbers("step", [step], 0)
    keep = None if keep is None else whole_numbers("keep", [keep], 1)[0]
    if real_numbers("timeout", [timeout])[0] <= 0:
        raise ConfigError(f"timeout={timeout} leaves no time to wait; give seconds above 0")
    if (chosen := parse_compression(compression)) and not chosen.suits("zarr3"):
        raise ConfigError(f"a checkpoint cannot have compression={compression!r}; use zstd, gzip, blosc or None")
    store = open_store(url, durable=durable, options=storage_options)
    store.check_writable()
    require_conditions(store, "a checkpoint", "save it to another store")
    taken = snapshots.Snapshot(tree)
    if (rank is None) != (world is None) and (rank, world) not in ((0, None), (None, 1)):
        raise ConfigError("give both rank= and world=, or neither")
    rank, world = taken.place if rank is None or world is None else whole_numbers("rank= and world=", [rank, world], 0)
    if not rank < world <= _MOST_HOSTS:
        raise ConfigError(
            f"rank={rank} of world={world} does not exist; ranks count from 0, to at most {_MOST_HOSTS:,}"
        )
    host = (Host if rank else Leader)(
        Folder(store), step, taken, rank, world, timeout, None if attempt is None else str(attempt), chosen, keep
    )
    return pending.start((store.identity, rank), f"step {step} of {store.url}", taken.take, host.run)


def restore(
    url: Location,
    step: int | None = None,
    *,
    select: str | Sequence[Any] | Callable[[tuple[Any, ...]], bool] | None = None,
    like: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Load one step of a checkpoint, whole or in part.

    Args:
        url: The path or URL that was given to `save`.
        step: The step to load; by default the latest.
        select: The parts to load, which keep their places in the tree: a path as "params/dense" or as a tuple of keys,
            a list of paths, or a function that gets each leaf's tuple of keys and says whether to load it.
        like: A tree of what to load, and how. A `Shard` gets its slice, a JAX array or ShapeDtypeStruct its sharding,
            and a tensor its device. Shapes and dtypes must match. None stands for a whole part as it was saved.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        The tree. Its arrays are NumPy arrays, unless `like` says otherwise.

    Example:
        >>> af.checkpoint.save("run", {"weights": np.arange(3), "rate": 0.1}, step=100).result()
        >>> af.checkpoint.restore("run")
        {'weights': array([0, 1, 2]), 'rate': 0.1}
        >>> af.checkpoint.restore("run", step=100, select="rate")
        {'rate': 0.1}
    """
    step = None if step is None else whole_numbers("step", [step], 0)[0]
    return restoring.restore(Folder(open_store(url, options=storage_options)), step, select, like)


def steps(url: Location, *, storage_options: Mapping[str, Any] | None = None) -> list[int]:
    """List the steps of a checkpoint that can be restored.

    Args:
        url: The path or URL that was given to `save`.
        storage_options: Keywords for the fsspec file system of a remote URL, such as its credentials.

    Returns:
        The published steps in ascending order. A step that is still being saved is left out.

    Example:
        >>> af.checkpoint.steps("run")
        []
        >>> af.checkpoint.save("run", {"weights": np.ones(3)}, step=100).result()
        >>> af.checkpoint.steps("run")
        [100]
    """
    return Folder(open_store(url, options=storage_options)).published()
