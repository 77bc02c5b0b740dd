import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from arrayflow import checkpoint
from tests.servers.s3 import free_port
from tests.support import python

pytestmark = pytest.mark.frameworks

JAX = """
import json, sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from arrayflow import checkpoint
from arrayflow.checkpoint.parameters import Parameter, _Fixed
url, options = sys.argv[1], json.loads(sys.argv[2])
written, traces, write, load = [], [], Parameter.write, _Fixed.load
Parameter.write = lambda self, box, values: written.append(values.nbytes) or write(self, box, values)
_Fixed.load = lambda *args: traces.append(args[-1]) or load(*args)

devices = np.array(jax.devices())
assert len(devices) == 8
grid, line = Mesh(devices.reshape(4, 2), ("host", "model")), Mesh(devices[:6], ("x",))
values = np.random.default_rng(0).normal(size=(1200, 1200)).astype("float32")
tree = {
    "w": jax.device_put(values, NamedSharding(grid, P("host", "model"))),
    "half": jax.device_put(values.astype(jax.numpy.bfloat16), NamedSharding(grid, P(None, "model"))),
    "tiny": jax.device_put(values[0].astype(jax.numpy.float8_e4m3fn), NamedSharding(grid, P())),
    "count": jax.numpy.array(3),
}
expected = jax.tree.map(np.array, tree)
pendings = [checkpoint.save(url, tree, 1, rank=rank, world=4, storage_options=options) for rank in range(4)]
jax.jit(lambda w: w + 1, donate_argnums=0)(tree["w"]).block_until_ready()
for pending in pendings:
    pending.result()
assert sum(written) == sum(each.nbytes for each in expected.values())

rows = lambda each: NamedSharding(line, P(*["x"][:each.ndim]))
like = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=rows(each)), expected)
for name, found in checkpoint.restore(url, like=like, storage_options=options).items():
    assert found.sharding == like[name].sharding
    assert (found.dtype, np.asarray(found).tobytes()) == (expected[name].dtype, expected[name].tobytes())

for host in range(3):  # Each has two of the six devices.
    traces.clear()
    own = checkpoint.Shard(jax.ShapeDtypeStruct((400, 1200), "f4"), slice(400 * host, 400 * host + 400), values.shape)
    found = checkpoint.restore(url, like={"w": own}, storage_options=options)["w"]
    assert isinstance(found.data, jax.Array) and (found.data == values[own.index]).all()
    assert sum(trace.counts["bytes_read"] for trace in traces) < values.nbytes / 2
checkpoint.save("wide", np.array([2**40]), 1).result()
wide = checkpoint.Shard(jax.ShapeDtypeStruct((1,), "i8"), slice(1), 1)
for wrong in (lambda: checkpoint.save(url, jax.random.key(0), 2), lambda: checkpoint.restore("wide", like=wide)):
    try:
        wrong()
    except ValueError as error:
        print(error)
"""


@pytest.mark.on("local", "gcs")
def test_jax_arrays_on_eight_devices_come_back_on_six(place):
    settings = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=8", "JAX_PLATFORMS": "cpu"}
    Path("job.py").write_text(JAX)
    errors = python("job.py", place.url, json.dumps(place.options), env=settings).stdout
    assert "key_data" in errors
    assert "would narrow" in errors


HOST = """
import sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from arrayflow import checkpoint
from arrayflow.checkpoint.parameters import Parameter
address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would listen on the host's own address.
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
written, write = [], Parameter.write
Parameter.write = lambda self, box, values: written.append(values.nbytes) or write(self, box, values)

mesh, values = Mesh(np.array(jax.devices()), ("x",)), np.arange(64 * 48, dtype="f4").reshape(64, 48)
placed = lambda *axes: jax.make_array_from_callback(values.shape, NamedSharding(mesh, P(*axes)), values.__getitem__)
tree = {"cut": placed("x"), "everywhere": placed()}
assert not tree["cut"].is_fully_addressable
checkpoint.save("c", tree, 1, timeout=120).result()
like = {"cut": placed(None, "x"), "everywhere": placed("x")}
for name, found in checkpoint.restore("c", like=like).items():
    assert found.sharding == like[name].sharding and len(found.addressable_shards) == 2
    assert all((np.asarray(shard.data) == values[shard.index]).all() for shard in found.addressable_shards)
print(sum(written))
"""


def test_the_processes_of_a_jax_cluster_need_no_rank_or_world():
    settings = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    Path("host.py").write_text(HOST)
    address, values = f"127.0.0.1:{free_port()}", np.arange(64 * 48, dtype="f4").reshape(64, 48)
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(lambda rank: python("host.py", address, rank, env=settings, timeout=300), range(2))
        written = [int(run.stdout.split()[-1]) for run in runs]
    assert sum(written) == 2 * values.nbytes
    assert min(written) >= values.nbytes / 2
    np.testing.assert_equal(checkpoint.restore("c"), {"cut": values, "everywhere": values})


SHARING = """
import threading, jax
from arrayflow import checkpoint
from arrayflow.buffers import aligned
from arrayflow.checkpoint.parameters import Parameter
changed, write = threading.Event(), Parameter.write
Parameter.write = lambda *args: changed.wait() and write(*args)
values = aligned(2**16)
values[:] = 1
array = jax.device_put(values).block_until_ready()
pending = checkpoint.save("c", array, 1)
values[:] = 2
changed.set()
pending.result()
print(array[0])
"""


def test_a_jax_array_is_copied_since_its_memory_may_be_numpys():
    assert python("-c", SHARING, env={**os.environ, "JAX_PLATFORMS": "cpu"}).stdout.split() == ["2"]
    assert (checkpoint.restore("c") == 1).all()


def test_a_pytorch_model_and_its_optimiser_resume():
    import torch

    def made():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).bfloat16()
        optimiser = torch.optim.Adam(model.parameters())
        model(torch.randn(8, 4).bfloat16()).sum().backward()
        optimiser.step()
        others = [
            torch.randn(3, 5).to(torch.float8_e5m2).T,
            torch.tensor(1.5).bfloat16(),
            torch.randn(2, dtype=torch.cfloat).conj(),
        ]
        return model, {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "others": others}

    (model, tree), (fresh, like) = made(), made()
    weight = model[0].weight.detach().clone()
    pending = checkpoint.save("c", tree, 1)
    model[0].weight.data.zero_()
    pending.result()
    found = checkpoint.restore("c", like=like)
    fresh.load_state_dict(found["model"])
    assert torch.equal(fresh[0].weight, weight)
    torch.testing.assert_close(found["optimiser"]["state"], tree["optimiser"]["state"], rtol=0, atol=0)
    torch.testing.assert_close(found["others"], tree["others"], rtol=0, atol=0)
    np.testing.assert_array_equal(checkpoint.restore("c")["model"]["0.weight"].astype("f4"), weight.float().numpy())
    with pytest.raises(af.ConfigError, match="sparse"):
        checkpoint.save("c", torch.eye(2).to_sparse(), 2)
