import json
import os
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from arrayflow import checkpoint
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
