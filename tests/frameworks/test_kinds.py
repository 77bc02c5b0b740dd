"""The rows of tests/identity that need PyTorch or JAX."""

import pytest

from tests.identity.kinds import Kind, table
from tests.identity.test_kinds import check_row, run_rows

pytestmark = pytest.mark.frameworks

TENSORS = {
    "torch_seeded_tensor": """
        import torch
        torch.manual_seed($); GAINS = torch.rand(4)
        fn = lambda x: x * GAINS.numpy()
    """,
    "torch_bfloat16": """
        import torch
        GAINS = torch.full((4,), $, dtype=torch.bfloat16)
        fn = lambda x: x * GAINS.float().numpy()
    """,
    "torch_non_contiguous": "import torch; GAINS = torch.arange(12.0)[::$][:4]; fn = lambda x: x * GAINS.numpy()",
    "torch_sparse": "import torch; MIX = (torch.eye(4) * $).to_sparse(); fn = lambda x: x @ MIX.to_dense().numpy()",
    "torch_parameter": """
        import torch
        GAINS = torch.nn.Parameter(torch.ones(4) * $)
        fn = lambda x: x * GAINS.detach().numpy()
    """,
    "jax_array": "import jax.numpy as jnp; GAINS = jnp.full(4, $.0); fn = lambda x: x * np.asarray(GAINS)",
    "jax_random_key": "import jax; KEY = jax.random.key($); fn = lambda x: x + np.asarray(jax.random.uniform(KEY))",
}

MODELS = {
    "torch_sequential": """
        import torch
        torch.manual_seed($)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4)).double()
        fn = lambda x: model(torch.tensor(x)).detach().numpy()
    """,
    "torch_layer_setting": """
        import torch
        model = torch.nn.Sequential(torch.nn.LeakyReLU(0.$))
        fn = lambda x: model(torch.tensor(-x)).numpy()
    """,
    "torch_module_subclass": """
        import torch
        class Net(torch.nn.Module):
            def __init__(self): super().__init__(); self.layer = torch.nn.Linear(4, 4).double()
            def forward(self, x): return self.layer(x) * $
        torch.manual_seed(0); model = Net(); fn = lambda x: model(torch.tensor(x)).detach().numpy()
    """,
    "torch_forward_hook": """
        import torch
        model = torch.nn.Identity(); model.register_forward_hook(lambda module, inputs, output: output * $)
        fn = lambda x: model(torch.tensor(x)).numpy()
    """,
    "torch_batch_norm_in_eval": """
        import torch
        model = torch.nn.BatchNorm1d(4).double().eval(); model.running_mean.fill_($)
        fn = lambda x: model(torch.tensor(x)).detach().numpy()
    """,
    "opaque_torch_script": Kind(
        """
        import torch
        torch.manual_seed($); traced_net = torch.jit.script(torch.nn.Linear(4, 4).double())
        fn = lambda x: traced_net(torch.tensor(x)).detach().numpy()
        """,
        opaque="traced_net",
    ),
    "jax_jit": "import jax; GAIN = $; scale = jax.jit(lambda v: v * GAIN); fn = lambda x: np.asarray(scale(x), float)",
}

KINDS = table(TENSORS, MODELS)


@pytest.fixture(scope="module")
def rows(request, tmp_path_factory):
    return run_rows(KINDS, request, tmp_path_factory.mktemp("kinds"))


@pytest.mark.parametrize("name", KINDS)
def test_only_a_change_reruns(name, rows):
    check_row(KINDS[name], rows / name)
