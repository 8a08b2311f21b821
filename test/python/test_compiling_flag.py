"""What a model hears when it asks `torch.compiler.is_compiling()`."""

import concurrent.futures
import copy

import pytest
import torch
import transformers
from torch.compiler import is_compiling

import torch_kiln

X = torch.tensor([1.0, -2.0, 3.0])


def checked(x, ask=is_compiling):
    if not ask() and x.isnan().any():
        raise ValueError("NaN")
    return x + 1


def doubled_if_compiling(x):
    return x * 2 if torch.compiler.is_compiling() else x


@pytest.mark.parametrize("ask", [is_compiling, torch._dynamo.is_compiling, transformers.utils.is_tracing])
def test_code_that_cannot_be_traced_as_in_eager_hears_yes(ask):
    torch.testing.assert_close(torch_kiln.compile(lambda x: checked(x, ask))(X), X + 1)
    assert ask() is False


def test_all_other_code_hears_what_it_does_in_eager():
    def model(x):
        return doubled_if_compiling(checked(doubled_if_compiling(checked(doubled_if_compiling(x)))))

    for function in (doubled_if_compiling, model):
        torch.testing.assert_close(torch_kiln.compile(function)(X), function(X))


def test_a_size_stays_dynamic_if_a_yes_allows_it():
    def model(x):
        return x / (x.size(0) if is_compiling() else int(x.size(0)))

    fast = torch_kiln.compile(model, (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.testing.assert_close(fast(X[:2]), X[:2] / 2)


def test_other_threads_hear_no():
    def model(x):
        assert is_compiling()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return x + pool.submit(lambda: 5 * is_compiling() + 1).result()

    torch.testing.assert_close(torch_kiln.compile(model)(X), X + 1)


def test_a_branch_that_no_answer_avoids_is_named():
    def model(x):
        return -x if checked(x).sum() > 0 else x

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(torch_kiln.CaptureError, match=f":{line}: Python code branches"):
        torch_kiln.compile(model, (X,))


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(model.config, 16)
        self.cache.early_initialization(1, 2, 8, torch.float32, "cpu")

    def forward(self, tokens):
        return self.model(tokens, cache=self.cache).logits


@pytest.mark.parametrize("kind", ["llama", pytest.param("mixtral", marks=pytest.mark.exhaustive)])
def test_a_static_cache_takes_prompts_of_any_length(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, num_hidden_layers=1, head_dim=8, **sizes)
    model = Decoder(transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False))
    eager, tokens = copy.deepcopy(model), torch.randint(50, (1, 9))
    fast = torch_kiln.compile(model, (tokens,), dynamic_shapes=({1: torch.export.Dim("n", max=16)},))
    for some in tokens.split([4, 2, 3], dim=1):
        torch.testing.assert_close(fast(some), eager(some))
