"""The memory that a program on the CPU keeps for its intermediate tensors."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_kiln
from e2e_testing.harness.matching import assert_matches
from torch_kiln._runtime.workspace import _free_blocks


def test_it_grows_with_the_input_and_survives_saving(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 256), torch.nn.Linear(256, 3)).requires_grad_(False)
    rows = {0: torch.export.Dim("rows")}
    torch_kiln.compile(model, (torch.ones(2, 4),), dynamic_shapes=(rows,)).save(tmp_path / "a.kiln")
    loaded = torch_kiln.load(tmp_path / "a.kiln")
    inputs = [torch.randn(count, 4) for count in (5, 900, 2, 20000, 31, 20000, 7)]
    with ThreadPoolExecutor(3) as pool:
        assert_matches(list(pool.map(loaded, inputs)), [model(x) for x in inputs])
    assert 1 <= loaded._main_program().code.workspace_bytes() / (20000 * 256 * 4) < 1.1


def test_programs_share_it_until_one_is_dropped():
    models = [
        torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 3)).requires_grad_(False)
        for width in (256, 1024)
    ]
    x, rows = torch.randn(3000, 4), {0: torch.export.Dim("rows")}
    small, large = (torch_kiln.compile(model, (x,), dynamic_shapes=(rows,)) for model in models)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda call: call(x), [small, large] * 10))
    assert_matches(results, [model(x) for model in models] * 10)
    (session,) = small._main_program().code._sessions.values()
    blocks = _free_blocks(session.device)
    blocks.clear()
    for call in (small, large, small):
        call(x)
    assert [block.byte_length() for block in blocks] == [large._main_program().code.workspace_bytes()]
    del large
    gc.collect()
    assert_matches(small(x), models[0](x))
    assert [block.byte_length() for block in blocks] == [session.workspace.size]


def test_a_call_that_needs_too_much_leaves_later_ones_working():
    def model(x):
        cube = x[:, None, None] * x[:, None] * x
        return (cube @ cube).sum((1, 2))

    x = torch.rand(5)
    compiled = torch_kiln.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    with pytest.raises(torch_kiln.ExecutionError, match="too large for this machine's memory"):
        compiled(torch.rand(100_000))
    assert_matches(compiled(x), model(x))
