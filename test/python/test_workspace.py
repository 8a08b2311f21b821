"""The memory that a program on the CPU keeps for its intermediate tensors."""

from concurrent.futures import ThreadPoolExecutor

import torch

import torch_kiln
from e2e_testing.framework import assert_matches


def test_it_grows_with_the_input_and_survives_saving(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 256), torch.nn.Linear(256, 3)).requires_grad_(False)
    rows = {0: torch.export.Dim("rows")}
    torch_kiln.compile(model, (torch.ones(2, 4),), dynamic_shapes=(rows,)).save(tmp_path / "a.kiln")
    loaded = torch_kiln.load(tmp_path / "a.kiln")
    inputs = [torch.randn(count, 4) for count in (5, 900, 2, 20000, 31, 20000, 7)]
    with ThreadPoolExecutor(3) as pool:
        assert_matches(list(pool.map(loaded, inputs)), [model(x) for x in inputs])
    assert 1 <= loaded._main_program().code.workspace_bytes() / (20000 * 256 * 4) < 1.1
