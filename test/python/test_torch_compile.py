"""`torch.compile(model, backend="kiln")`. Without `fallback`, an op that ran in eager is an error."""

import copy
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torch_kiln
from e2e_testing.harness.framework import randomized
from e2e_testing.harness.matching import assert_matches
from e2e_testing.models.trainees import STEPS, WithLoss
from torch_kiln._compiler import traces
from torch_kiln._integrations.dynamo import parts
from torch_kiln._runtime.code import observed_calls


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def compiles(monkeypatch):
    """The programs that have been compiled so far."""
    made, make = [], parts.CompilingExecutable

    def counted(*args):
        made.append(make(*args))
        return made[-1]

    monkeypatch.setattr(parts, "CompilingExecutable", counted)
    return made


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="kiln", dynamic=dynamic, options={"fallback": False, **options})


def with_gradients(function, *inputs, parameters=()):
    result = function(*inputs)
    varied = [x for x in (*inputs, *parameters) if x.requires_grad]
    slope = torch.arange(result.numel()).cos().view(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, varied, slope, allow_unused=True)


def small_network():
    return randomized(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)))


@torch.library.custom_op("kiln_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, grad: doubled(grad))


@pytest.mark.parametrize("options", [{}, {"output_type": "tosa"}, {"backend": "reference"}], ids=str)
@torch.no_grad()
def test_inference_keeps_eagers_strides(options):
    model, x = small_network(), torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)
    result = compiled(model, **options)(x)
    assert_matches(result, model(x))
    assert result.stride() == model(x).stride()


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_encoder_layers_fast_path(norm_first):
    model = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[2], [4]])
    assert_matches(compiled(model)(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


CHANGES = {
    "in_place": lambda model: model[0].weight.mul_(2),
    "through_data": lambda model: model[0].weight.data.mul_(2),
    "new_data": lambda model: setattr(model[0].weight, "data", model[0].weight * 2),
    "new_parameter": lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
    "through_numpy": lambda model: model[0].weight.detach().numpy().__imul__(2),
    "buffer": lambda model: model[1].running_mean.add_(1),
    "state_dict": lambda model: model.load_state_dict(small_network().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changed_weights_are_noticed(change):
    model, x = small_network(), torch.randn(1, 3, 8, 8)
    fast = compiled(model)
    for _ in range(3):
        assert_matches(fast(x), model(x))
        CHANGES[change](model)


@torch.no_grad()
def test_weights_are_frozen_again_once_they_rest(compiles):
    model, x = small_network(), torch.randn(1, 3, 8, 8)
    fast, counts = compiled(model), []
    for call in range(14):
        if call in (2, 4, 13):
            model[0].weight.neg_()
        assert_matches(fast(x), model(x))
        counts.append(len(compiles))
    assert counts == [1] * 4 + [2] * 10


@torch.no_grad()
def test_modules_of_one_class_keep_their_own_weights():
    x, models = torch.randn(1, 3, 8, 8), [small_network(), small_network()]
    for model in models * 2:
        assert_matches(compiled(model)(x), model(x))


@torch.no_grad()
def test_weights_mapped_from_a_file(tmp_path):
    model, x, path = small_network(), torch.randn(1, 3, 8, 8), tmp_path / "weights.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    saved = path.read_bytes()
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    fast = compiled(model)
    for _ in range(2):
        assert_matches(fast(x), model(x))
        model[0].weight.data.add_(1)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("engine", ["backend", "compile_step"])
@pytest.mark.parametrize("has_view", [False, True])
def test_training_moves_weights_out_of_their_file(engine, has_view, tmp_path):
    eager, path = WithLoss(nn.Linear(5, 3), lambda f, x: f(x).square().sum()), tmp_path / "a.safetensors"
    safetensors.torch.save_file(eager.state_dict(), path)
    model = copy.deepcopy(eager)
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    view = model.inner.weight.detach().numpy() if has_view else None
    assert str(path) in Path("/proc/self/maps").read_text()
    steps = [
        STEPS[x](m, torch.optim.SGD(m.parameters(), 0.1)) for x, m in [(engine, model), ("eager", eager)]
    ]
    for x in torch.randn(2, 4, 5):
        assert_matches(*(step(x) for step in steps))
    assert_matches(model.state_dict(), eager.state_dict())
    assert (str(path) in Path("/proc/self/maps").read_text()) == has_view
    assert view is None or (view == model.inner.weight.detach().numpy()).all()


def test_gradients_become_grad_without_a_copy():
    model, addresses = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), {}
    for weight in model.parameters():
        weight.register_hook(lambda grad, key=weight: addresses.update({key: grad.data_ptr()}))
    compiled(model)(torch.randn(64, 256)).sum().backward()
    assert {weight: weight.grad.data_ptr() for weight in model.parameters()} == addresses


def test_graph_break_on_a_value(compiles):
    def branching(x):
        y = x.sin()
        return y.exp() if y.sum() > 0 else y * y

    fast = compiled(branching)
    for sign in (1, -1):
        x = (torch.rand(5) * sign).requires_grad_()
        assert_matches(with_gradients(fast, x), with_gradients(branching, x))
    assert len(compiles) == 6


def test_one_pair_of_programs_serves_dynamic_sizes(compiles):
    model = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    fast, parameters = compiled(model, dynamic=True), list(model.parameters())
    for batch, length in [(3, 5), (4, 9), (2, 7)]:
        x = torch.randn(batch, length, 16, requires_grad=True)
        assert_matches(*(with_gradients(f, x, parameters=parameters) for f in (fast, model)))
    assert len(compiles) == 2


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.Linear(6, 3)), torch.randn(4, 8)

    def run(function):
        result, grads = with_gradients(torch.autocast("cpu")(function), x, parameters=model.parameters())
        assert (result.dtype, grads[0].dtype) == (torch.bfloat16, torch.float32)
        return result, [grad.bfloat16() for grad in grads]

    assert_matches(run(compiled(model)), run(model))


def test_views_stay_views_and_inputs_change():
    def function(x, y):
        z = x.add_(1) * y
        return z, z.t()[1:], y[0]

    x, y = torch.randn(3, 8)[:, ::2], torch.randn(3, 4)
    other = x.clone()
    z, part, row = compiled(function)(x, y)
    assert_matches(((z, part, row), x), (function(other, y), other))
    z.zero_()
    assert not part.any() and row.data_ptr() == y.data_ptr()


def test_dropout_has_one_mask_for_both_directions():
    x = torch.ones(4000, requires_grad=True)
    fast = compiled(lambda x: F.dropout(x, 0.25))
    result = fast(x)
    assert_matches(torch.autograd.grad(result.sum(), x)[0], result)
    assert 0.22 < (result == 0).float().mean() < 0.28 and not torch.equal(result, fast(x))


def test_batch_norm_on_large_inputs():
    model, x = nn.BatchNorm2d(3), (torch.randn(4, 3, 5, 5) * 1e15).requires_grad_()
    twin = copy.deepcopy(model)
    pairs = [(compiled(model), model), (twin, twin)]
    (_, grads), (_, expected) = (with_gradients(f, x, parameters=own.parameters()) for f, own in pairs)
    assert_matches([grads[0] * 1e15, *grads[1:]], [expected[0] * 1e15, *expected[1:]])
    assert_matches(model.state_dict(), twin.state_dict())


def test_unknown_op_runs_in_eager_with_one_warning(compiles):
    def function(x):
        return doubled(doubled(x.sin()).cos()).exp()

    x = torch.randn(5, requires_grad=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = with_gradients(compiled(function, fallback=True), x)
    assert_matches(actual, with_gradients(function, x))
    (message,) = (str(x.message) for x in caught if x.category is RuntimeWarning)
    assert "kiln_tests.doubled at" in message and "test_torch_compile.py" in message
    assert len(compiles) > 4


def test_unknown_op_is_an_error_without_fallback():
    with pytest.raises(torch_kiln.LoweringError, match=r"kiln_tests\.doubled"):
        compiled(lambda x: doubled(x) + 1)(torch.ones(3))


def test_gradient_of_an_op_that_checks_its_result():
    x = (torch.eye(3) + torch.rand(3, 3)).requires_grad_()
    inverse = compiled(lambda x: torch.linalg.inv(x))
    assert_matches(with_gradients(inverse, x), with_gradients(torch.linalg.inv, x))
    with pytest.raises(torch_kiln.ExecutionError, match="singular"):
        inverse(torch.zeros(3, 3))


def test_index_out_of_range_is_no_reason_to_fall_back():
    with pytest.raises(torch_kiln.ExecutionError, match="out of"):
        compiled(lambda x, at: x[at], fallback=True)(torch.ones(3), torch.tensor([3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu"}, "unknown option 'device'"),
        ({"backend": "tpu"}, "tpu"),
        ({"fallback": 0}, "True or"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(3))


def test_hugging_faces_trainer(compiles, tmp_path):
    torch_kiln.register_with_accelerate()
    torch_kiln.register_with_accelerate()
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    config.embd_pdrop = config.attn_pdrop = config.resid_pdrop = 0.0
    start = transformers.GPT2LMHeadModel(config)
    texts = [{"input_ids": x, "labels": x} for x in torch.randint(50, (8, 8))]

    def trained(backend):
        arguments = transformers.TrainingArguments(
            tmp_path,
            torch_compile_backend=backend,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            save_strategy="no",
        )
        model = copy.deepcopy(start)
        transformers.Trainer(model, arguments, train_dataset=texts).train()
        return list(model.parameters())

    expected = trained(None)
    assert not compiles
    assert_matches(trained("kiln"), expected)
    assert compiles


def test_generate_writes_a_static_cache_in_place(monkeypatch):
    captures, import_graph = [], traces.import_graph
    monkeypatch.setattr(traces, "import_graph", lambda x, *rest: captures.append(x) or import_graph(x, *rest))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
    options = {"max_new_tokens": 4, "cache_implementation": "static", "output_logits": True}

    def generate(prompt):
        return model.generate(torch.tensor([prompt]), return_dict_in_generate=True, **options).logits

    expected = [generate(prompt) for prompt in ([5, 6, 7], [9, 8, 7])]
    model.forward = compiled(model.forward)
    with observed_calls() as calls:
        torch.testing.assert_close([generate(prompt) for prompt in ([5, 6, 7], [9, 8, 7])], expected)
    assert len(calls[-1][0].overwriting) == 2

    _, decoding = captures
    graph, written = decoding.graph.graph, decoding.interface.written
    inputs, outputs = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    updates = [(outputs[n], inputs[at]) for n, at in written if inputs[at].meta["val"].dim() == 4]
    assert len(updates) == 2 and len(outputs) == len(written) + 1
    assert all(new.target is torch.ops.aten.index_put.default and new.args[0] is old for new, old in updates)


def test_a_tensor_with_a_fixed_address_is_no_weight(compiles):
    layer = nn.Linear(3, 3)
    fast = compiled(lambda x, keys: layer(x) @ keys)
    for _ in range(2):
        torch._dynamo.mark_static_address(keys := torch.randn(3, 2))
        with torch.no_grad():
            torch.testing.assert_close(fast(x := torch.randn(2, 3), keys), layer(x) @ keys)
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x[:2, :2].t(), x[2:, :2]),
        lambda x: (x[:2, ::2], x[:2, 1::2]),
        lambda x: (x.requires_grad_()[:2, :2], x[2:, 2:]),
    ],
)
def test_writes_to_strided_inputs_without_gradients(views):
    def model(x, y):
        before = x.sum()
        x[torch.tensor([1])] = y[0] + 1
        y.mul_(2)
        return before, x

    ours = torch.randn(4, 4)
    eagers, fast = ours.clone(), compiled(model)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(actual := fast(*views(ours)), model(*views(eagers)))
            torch.testing.assert_close(ours, eagers)
            assert actual[1].data_ptr() == ours.data_ptr()
