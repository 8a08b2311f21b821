"""On a GPU, writes to state work in place, and a generator's cache stays there."""

import pytest
import torch

import torch_kiln
from e2e_testing.harness.cuda_stand_in import launches
from e2e_testing.harness.gpu_copies import copied_bytes
from e2e_testing.harness.matching import assert_matches, relative_error
from e2e_testing.models.generators import model_named
from torch_kiln._runtime.generation.tokens import new_tokens

GPUS = ["vulkan", pytest.param("cuda", marks=pytest.mark.cuda)]
CAPACITY = 600


def write(table, index, row):
    table[index] = row
    return table[index - 1] + torch.arange(4.0)[index]


def test_a_write_to_a_row_launches_no_copy_of_the_rest():
    inputs = torch.zeros(5000, 64), torch.tensor([2]), torch.ones(64)
    compiled = torch_kiln.compile(write, inputs, backend="cuda", target="sm_80")
    assert {kernel.rpartition(" ")[2] for kernel in launches(compiled, inputs)} == {"1x1x1"}


@pytest.mark.parametrize("backend", GPUS)
def test_a_failed_call_undoes_its_write(backend, tmp_path):
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Buffer(torch.zeros(9, 3))

        def forward(self, index):
            return write(self.table, index, index.float() + 1), self.table.sum(1)

    torch_kiln.compile(Table(), (torch.tensor([1]),), backend=backend).save(tmp_path / "table.kiln")
    for compiled in torch_kiln.load(tmp_path / "table.kiln"), torch_kiln.compile(Table(), backend=backend):
        eager = Table()
        for index in torch.tensor([[1], [2]]):
            assert_matches(compiled(index), eager(index))
            with pytest.raises(torch_kiln.ExecutionError, match="index out of range"):
                compiled(index + 5)


@pytest.mark.parametrize("backend", GPUS)
@pytest.mark.parametrize("name", ["llama", pytest.param("t5", marks=pytest.mark.exhaustive)])
def test_a_generators_cache_stays_on_the_gpu(name, backend, monkeypatch, tmp_path):
    model, prompt = model_named(name), torch.tensor([[7, 30, 9]])
    lm = torch_kiln.compile_generator(model, max_length=CAPACITY, backend=backend)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True}
    lm.save(tmp_path / "lm.kiln")
    loaded, moved = torch_kiln.load(tmp_path / "lm.kiln"), copied_bytes(monkeypatch)

    def cache_copies():
        count = sum(size > 8 * CAPACITY for size in moved)
        moved.clear()
        return count

    ours, eagers = lm.generate(prompt, **options), model.generate(prompt, **options)
    assert torch.equal(ours.sequences, eagers.sequences) and cache_copies() <= 2
    layers = (getattr(x, "self_attention_cache", x).layers for x in (ours.cache, eagers.cache))
    assert relative_error(*(torch.stack([layer.values.cpu() for layer in each]) for each in layers)) < 1e-4

    cache_copies()
    saved = loaded._generation | {"end_tokens": []}
    tokens = list(new_tokens(loaded, saved, prompt[0].tolist(), saved["sampling"], 6))
    expected = model.generate(prompt, max_new_tokens=6, eos_token_id=None)[0, -6:]
    assert tokens == expected.tolist() and cache_copies() == 2
