"""Plain objects as arguments, and above all Hugging Face's caches."""

import collections
import copy
import numbers
import types

import pytest
import torch
import transformers

import torch_kiln
from torch_kiln._runtime.nesting import named_arrays

X = torch.tensor([1.0, -2.0, 3.0])


class Memory:
    scale = 2

    def __init__(self):
        self.rows, self.total, self.calls, self.parts, self.fresh = X[None], torch.zeros(3), 0, [], True

    def add(self, x):
        self.total += x
        self.rows = torch.cat([self.rows, x[None] * self.scale])
        self.calls += 1
        if hasattr(self, "fresh"):
            del self.fresh
            self.parts.append(types.SimpleNamespace(first=x + 1, owner=self))


def remember(x, memory):
    memory.add(x)
    is_int = isinstance(memory.calls, numbers.Integral) and isinstance(memory.rows.size(0), int)
    return memory.rows.sum(0) * memory.calls + memory.parts[0].first + is_int, memory


def assert_same_state(actual, expected):
    assert vars(actual).keys() == vars(expected).keys()
    torch.testing.assert_close(named_arrays(actual), named_arrays(expected))


def programs(fast):
    return sum(len(trace.programs) for trace in fast._traces)


@pytest.mark.parametrize("has_example", [False, True])
def test_the_callers_object_is_updated_and_may_grow(has_example):
    ours, eagers = Memory(), Memory()
    fast, total = torch_kiln.compile(remember, (X, ours) if has_example else None), ours.total
    for step in range(6):
        (actual, returned), (expected, _) = fast(X + step, ours), remember(X + step, eagers)
        torch.testing.assert_close(actual, expected)
        assert_same_state(ours, eagers)
        assert returned is ours and ours.parts[0].owner is ours and ours.total is total
        assert type(ours.calls) is int and ours.calls == step + 1
    assert programs(fast) <= 3


def test_an_example_still_holds_for_the_other_arguments():
    with pytest.raises(torch_kiln.ArgumentError, match=r"'x' must have shape \[3\]"):
        torch_kiln.compile(remember, (X, Memory()))(X[:1], Memory())


def test_a_class_attribute_is_followed(monkeypatch):
    fast = torch_kiln.compile(remember)
    fast(X, Memory())
    monkeypatch.setattr(Memory, "scale", 5)
    torch.testing.assert_close(fast(X, Memory())[0], remember(X, Memory())[0])


def test_a_call_that_raises_leaves_the_object_alone():
    fast, memory = torch_kiln.compile(lambda i, memory: remember(X, memory)[0][i]), Memory()
    with pytest.raises(torch_kiln.ExecutionError):
        fast(torch.tensor([7]), memory)
    assert_same_state(memory, Memory())
    assert (memory.calls, memory.parts) == (0, [])


def test_one_object_in_two_places_stays_one():
    def model(first, second):
        first.x = first.x + 1
        return second.x * 2

    fast, box = torch_kiln.compile(model), types.SimpleNamespace(x=X)
    torch.testing.assert_close(fast(box, copy.copy(box)), X * 2)
    torch.testing.assert_close(fast(box, box), (X + 2) * 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda n: {"step3": 1, "step4": 2}.get(f"step{n}", 0),
        lambda n: (str(n / 2), repr([n]), f"{n > 3}"),
        lambda n: (getattr(n, "real", 0), isinstance(n / 2, float), isinstance(n > 3, bool)),
        lambda n: 2 ** (20 * n) % 1000003,
        lambda n: n * 2**61 // 2**60,
    ],
    ids=["key", "text", "attributes", "power", "product"],
)
def test_an_integer_that_varies_is_still_an_int(use):
    def model(x, box):
        return x + 1, use(box.n)

    fast = torch_kiln.compile(model)
    for n in (2, 3, 4, 3, 5):
        assert fast(X, types.SimpleNamespace(n=n))[1] == use(n)


def test_attributes_keep_eagers_order():
    def rotate(box):
        name = next(iter(vars(box)))
        setattr(box, name, vars(box).pop(name))
        return getattr(box, name) + 1

    fast, box = torch_kiln.compile(rotate), types.SimpleNamespace(a=X, b=-X)
    torch.testing.assert_close([fast(box) for _ in range(3)], [X + 1, 1 - X, X + 1])
    assert box.a is X


@pytest.mark.parametrize(
    "model",
    [
        lambda first, second, box: first.append(1) or X * len(second),
        lambda first, second, box: first.append(1) or X * len(box.items),
        lambda first, second, box: box.items.append(1) or X * len(first),
    ],
)
def test_a_changed_list_may_occur_only_once(model):
    fast, shared = torch_kiln.compile(model), []
    torch.testing.assert_close(fast([], [], types.SimpleNamespace(items=[])), X * 0)
    with pytest.raises(torch_kiln.ArgumentError, match="list that occurs twice"):
        fast(shared, shared, types.SimpleNamespace(items=shared))
    assert shared == []


def test_a_list_that_occurs_twice_is_refused_before_any_write():
    fast, total, shared = torch_kiln.compile(lambda x, a, b: a.append(1) or x.add_(1) * len(b)), X.clone(), []
    with pytest.raises(torch_kiln.ArgumentError, match="list that occurs twice"):
        fast(total, shared, shared)
    assert torch.equal(total, X)


@pytest.mark.parametrize("holder", [dict, lambda table: types.SimpleNamespace(table=table)])
def test_equal_keys_of_other_types_are_told_apart(holder):
    def model(given):
        return X.long() * next(iter(getattr(given, "table", given)))

    fast = torch_kiln.compile(model)
    for key in 1, 1.0, 1:
        torch.testing.assert_close(fast(holder({key: X})), model(holder({key: X})))


def test_an_object_that_the_model_holds_too_is_refused():
    default = types.SimpleNamespace()

    def model(x, mode):
        return x if mode is default else -x

    fast = torch_kiln.compile(model)
    torch.testing.assert_close(fast(X, types.SimpleNamespace()), -X)
    for call in (fast, lambda *args: torch_kiln.lower(model, args)):
        with pytest.raises(torch_kiln.ArgumentError, match="also held by the model"):
            call(X, default)


def test_what_could_not_be_updated_is_refused(tmp_path):
    with pytest.raises(torch_kiln.ArgumentError, match=r"\['queue'\]' is a deque"):
        torch_kiln.compile(lambda box: X, (types.SimpleNamespace(queue=collections.deque([X])),))
    with pytest.raises(torch_kiln.CaptureError, match="stores a tensor in its argument 'memory'"):
        torch_kiln.lower(lambda x, memory: remember(x, memory)[0], (X, Memory()))
    with pytest.raises(torch_kiln.ArgumentError, match="assigns to an object"):
        torch_kiln.compile(remember, (X, Memory())).save(tmp_path / "model.kiln")


def test_an_object_that_is_only_read_can_be_saved(tmp_path):
    box = types.SimpleNamespace(x=X, power=2)
    torch_kiln.compile(lambda box: box.x**box.power, (box,)).save(tmp_path / "model.kiln")
    torch.testing.assert_close(torch_kiln.load(tmp_path / "model.kiln")(box), X**2)


def language_model(kind, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, num_hidden_layers=1, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def follow(fast, model, cache, lengths, arguments=lambda tokens, total: {"input_ids": tokens}):
    eagers, total = copy.deepcopy(cache), 0
    for length in lengths:
        given = arguments(torch.randint(50, (1, length)), total := total + length)
        actual, expected = fast(**given, cache=cache), model(**given, cache=eagers)
        torch.testing.assert_close(actual.logits, expected.logits)
        assert actual.cache is cache and cache.get_seq_length() == eagers.get_seq_length()
        assert_same_state(cache, eagers)


@pytest.mark.exhaustive
def test_a_dynamic_cache_and_its_mask_grow_without_more_compiles():
    def with_mask(tokens, total):
        return {"input_ids": tokens, "attention_mask": torch.arange(total)[None] > 0}

    fast = torch_kiln.compile(model := language_model("llama"))
    follow(fast, model, transformers.DynamicCache(), [3, 1, 1, 1, 1, 1], with_mask)
    assert programs(fast) <= 3


def test_dynamic_shapes_name_an_axis_of_all_tensors_in_a_cache():
    model, tokens = language_model("llama"), torch.tensor([[1, 2, 3]])
    cache, past = model(tokens).cache, torch.export.Dim("past", max=5)
    example = {"input_ids": tokens[:, :1], "cache": cache}
    fast = torch_kiln.compile(model, kwargs=example, dynamic_shapes={"cache": {2: past}})
    follow(fast, model, cache, [1, 1, 1])
    assert programs(fast) == 1
    with pytest.raises(torch_kiln.ArgumentError, match="past = 6 is outside"):
        fast(**example)


def test_a_static_cache_is_written_in_place():
    model = language_model("llama")
    cache, fast = transformers.StaticCache(model.config, 6), torch_kiln.compile(model)
    follow(fast, model, cache, [2])
    keys = cache.layers[0].keys
    follow(fast, model, cache, [2, 2])
    assert cache.layers[0].keys is keys and programs(fast) == 2
    before = copy.deepcopy(cache)
    with pytest.raises(torch_kiln.ExecutionError):
        fast(input_ids=torch.tensor([[1, 2]]), cache=cache)
    assert_same_state(cache, before)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_static", [False, True])
def test_sliding_windows(is_static):
    model = language_model("mistral", sliding_window=7)
    config, fast = model.config, torch_kiln.compile(model)
    cache = transformers.StaticCache(config, 32) if is_static else transformers.DynamicCache(config=config)
    follow(fast, model, cache, [2, *[1] * 14])
    assert programs(fast) <= 5


@pytest.mark.exhaustive
def test_an_encoder_decoder_cache():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    encoded, fast = model.encoder(torch.tensor([[4, 5, 6]])), torch_kiln.compile(model)
    cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
    follow(fast, model, cache, [1] * 6, lambda x, _: {"decoder_input_ids": x, "encoder_outputs": encoded})
    assert programs(fast) <= 3
