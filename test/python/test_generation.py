"""compile_generator, against the `generate` of small random models."""

import copy
import dataclasses
import functools

import pytest
import torch
import transformers

import torch_kiln
from e2e_testing.models.generators import (
    MAX_LENGTH,
    VOCABULARY,
    byte_tokenizer,
    generator,
    model_named,
    word_tokenizer,
)
from torch_kiln._compiler.traces import Trace
from torch_kiln._runtime.hardware import thread_count

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def padded(batch, length, side="left"):
    mask = (torch.arange(length) >= 2 * torch.arange(batch)[:, None]).long()
    mask = mask if side == "left" else mask.flip(1)
    return {"input_ids": tokens(batch, length) * mask, "attention_mask": mask}


def assert_generates_alike(model, lm, **arguments):
    arguments = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True} | arguments
    torch.manual_seed(1)
    expected = model.generate(**arguments)
    torch.manual_seed(1)
    actual = lm.generate(**arguments)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=2e-4)
    return actual, expected


@pytest.fixture
def traces(monkeypatch):
    made, original = [], Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda *args: made.append(original(*args)))
    return made


OTHERS = "gemma3 qwen3_moe deepseek_v3 opt bloom falcon gpt_neox phi3 bart".split()


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "mistral", "mixtral", "t5", exhaustive("qwen2"), *map(exhaustive, OTHERS)]
)
def test_any_prompt_length_gives_eagers_tokens_without_compiling(name, traces):
    model, lm = generator(name)
    traces.clear()
    for length in (2, 3, 8, 17, MAX_LENGTH - 9):
        assert_generates_alike(model, lm, input_ids=tokens(1, length, seed=length))
    assert not traces
    assert_generates_alike(model, lm, input_ids=tokens(1, 1))
    assert not traces or model.config.is_encoder_decoder


@pytest.mark.parametrize(
    "name", ["llama", *map(exhaustive, ["gpt2", "qwen2", "mistral", "mixtral", "t5", *OTHERS])]
)
def test_padded_batches_of_any_size(name, traces):
    model, lm = generator(name)
    side = "right" if model.config.is_encoder_decoder else "left"
    assert_generates_alike(model, lm, **padded(3, 7, side))
    traces.clear()
    assert_generates_alike(model, lm, **padded(2, 4, side))
    assert_generates_alike(model, lm, **padded(5, 12, side))
    assert_generates_alike(model, lm, **padded(2, 5, side), num_beams=3, num_return_sequences=2)
    assert not traces


@pytest.mark.parametrize("batch", [1, exhaustive(2)])
def test_whisper(batch):
    model, lm = generator("whisper")
    sound = torch.randn(batch, 8, 24, generator=torch.Generator().manual_seed(0))
    assert_generates_alike(model, lm, input_features=sound)
    with pytest.raises(torch_kiln.ArgumentError, match="reads input_features"):
        lm.save("unused.kiln")


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 2.0, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3, "input_ids": tokens(1, 3).repeat(1, 3)},
        exhaustive({"guidance_scale": 2.0, "negative_prompt_ids": tokens(1, 3)}),
        exhaustive({"input_ids": None, "inputs_embeds": torch.linspace(-1, 1, 96).sin().view(1, 3, 32)}),
    ],
    ids=lambda options: "-".join(options),
)
def test_options_of_generate(options):
    assert_generates_alike(*generator("llama"), **{"input_ids": tokens(1, 9)} | options)


def test_a_returned_cache_holds_eagers_rows_and_continues():
    model, lm = generator("llama")
    actual, expected = assert_generates_alike(model, lm, input_ids=tokens(1, 4))
    for ours, theirs in zip(actual.cache.layers, expected.cache.layers, strict=True):
        torch.testing.assert_close(ours[:2], (theirs.keys, theirs.values), rtol=1e-4, atol=1e-4)
    for seed in (1, 2):
        longer = torch.cat([actual.sequences, tokens(1, 3, seed=seed)], 1)
        continued = lm.generate(longer, cache=copy.deepcopy(actual.cache), max_new_tokens=5)
        assert torch.equal(continued, model.generate(longer, max_new_tokens=5))


def test_pipeline_streams_and_stops(capsys):
    model, lm = generator("llama")
    tokenizer = word_tokenizer()
    assert isinstance(lm, type(model))
    answers = []
    for each in (model, lm):
        pipeline = transformers.pipeline("text-generation", model=each, tokenizer=tokenizer, device="cpu")
        options = {"max_new_tokens": 12, "do_sample": False, "streamer": transformers.TextStreamer(tokenizer)}
        answer = pipeline(
            "w5 w9", stopping_criteria=[lambda ids, _: torch.tensor([ids.shape[1] > 7])], **options
        )
        answers.append((answer, capsys.readouterr().out))
    assert answers[0] == answers[1]
    assert len(answers[1][1].split()) == 8


def test_the_model_stays_as_it_was_and_is_followed():
    model = model_named("llama")
    before, prompt = dict(vars(model)), tokens(1, 4)
    lm = torch_kiln.compile_generator(model, MAX_LENGTH)
    assert type(model) is transformers.LlamaForCausalLM
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())
    first, _ = assert_generates_alike(model, lm, input_ids=prompt)
    model.lm_head.weight.data.neg_()
    second, _ = assert_generates_alike(model, lm, input_ids=prompt)
    assert not torch.equal(first.sequences, second.sequences)


def test_hooks_are_followed():
    model, lm = generator("llama")
    plain, _ = assert_generates_alike(model, lm, input_ids=tokens(1, 4))
    with model.register_forward_hook(lambda _, args, output: setattr(output, "logits", -output.logits)):
        hooked, _ = assert_generates_alike(model, lm, input_ids=tokens(1, 4))
        with pytest.raises(torch_kiln.ArgumentError, match="cannot hold a hook"):
            lm.save("unused.kiln")
    assert not torch.equal(plain.sequences, hooked.sequences)


def test_stop_strings():
    model, lm = generator("llama")
    tokenizer = byte_tokenizer()
    stop = tokenizer.decode(model.generate(tokens(1, 4), max_new_tokens=4)[0, -2:])
    options = {"stop_strings": [stop], "tokenizer": tokenizer}
    actual, _ = assert_generates_alike(model, lm, input_ids=tokens(1, 4), **options)
    assert actual.sequences.shape == (1, 8)


def test_a_change_between_two_tokens_is_followed():
    model, lm = generator("gpt2")
    weight = model.transformer.ln_f.weight

    def flip(ids, scores):
        if ids.shape[1] in (6, 9):
            weight.data.neg_()
        return scores

    flipped, _ = assert_generates_alike(model, lm, input_ids=tokens(1, 3), logits_processor=[flip])
    assert not torch.equal(flipped.sequences, lm.generate(tokens(1, 3), max_new_tokens=9))


def test_only_torch_gives_up_its_threads_and_only_meanwhile():
    before, seen = torch.get_num_threads(), set()

    def note(ids, scores):
        seen.add((torch.get_num_threads(), thread_count()))
        return scores

    torch.set_num_threads(2)
    try:
        generator("llama")[1].generate(tokens(1, 3), max_new_tokens=2, logits_processor=[note])
        assert (seen, torch.get_num_threads()) == ({(1, thread_count())}, 2)
    finally:
        torch.set_num_threads(before)


def test_making_another_model_traces_nothing(traces):
    model, lm = generator("llama")
    lm.generate(tokens(1, 4), max_new_tokens=2)
    traces.clear()
    type("AnotherLlama", (type(model),), {})(model.config)
    dataclasses.make_dataclass("AnotherOutput", ["x"], bases=(transformers.utils.ModelOutput,))(1)
    assert_generates_alike(model, lm, input_ids=tokens(1, 4))
    assert not traces


def test_programs_share_their_weights():
    _, lm = generator("llama")
    codes = [x._programs_to_save()[0].code for x, _ in lm._generator.usual_calls()]
    held = {x.ctypes.data: x.nbytes for code in codes for x in code.parameters.values()}
    assert len(codes) == 2
    assert sum(held.values()) < 1.1 * max(sum(x.nbytes for x in code.parameters.values()) for code in codes)


def test_going_past_max_length():
    _, lm = generator("llama")
    for options in ({"max_new_tokens": MAX_LENGTH - 3}, {"max_length": MAX_LENGTH + 2}):
        with pytest.raises(torch_kiln.ArgumentError, match=f"come to {MAX_LENGTH + 1}, but max_length is"):
            lm.generate(tokens(1, 4), **options)
    with pytest.raises(torch_kiln.ArgumentError, match="max_length is"):
        lm(tokens(1, MAX_LENGTH + 1))


def test_a_failed_call_leaves_the_cache_usable():
    _, lm = generator("llama")
    first = lm.generate(tokens(1, 4), max_new_tokens=2, return_dict_in_generate=True)
    before = [x.clone() for x in first.cache.tensors]
    with pytest.raises(IndexError):
        lm(torch.tensor([[VOCABULARY]]), position_ids=torch.tensor([[5]]), cache=first.cache)
    assert first.cache.get_seq_length() == 5
    assert all(map(torch.equal, first.cache.tensors, before))


def test_a_failed_first_call_leaves_no_source_in_the_cache():
    model, lm = generator("t5")
    cache = lm.generate(tokens(1, 4), max_new_tokens=2, return_dict_in_generate=True).cache
    cache.reset()
    with pytest.raises(IndexError):
        lm(tokens(1, 4), decoder_input_ids=torch.tensor([[VOCABULARY]]), cache=cache)
    arguments = {"input_ids": tokens(1, 4, seed=1), "decoder_input_ids": tokens(1, 1)}
    actual = lm(**arguments, cache=cache).logits
    torch.testing.assert_close(actual, model(**arguments).logits, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"cache_implementation": "quantized"}, "quantized"),
        ({"cache_implementation": "paged"}, "continuous batching"),
        ({"is_causal": False}, "is_causal"),
        ({"use_cache": False, "position_ids": torch.tensor([[0, 1, 0]])}, "packed sequences"),
        ({"cache": transformers.DynamicCache()}, "not a DynamicCache"),
    ],
)
def test_unsupported_options_are_refused(options, message):
    with pytest.raises(torch_kiln.ArgumentError, match=message):
        generator("llama")[1].generate(tokens(1, 3), max_new_tokens=2, **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mamba", "holds keys and values"),
        ("lfm2", "holds keys and values"),
        ("gpt_neo", "of fixed size"),
        ("moshi", "lacks the sliding window"),
    ],
)
def test_unsuitable_models_are_refused(name, message):
    with pytest.raises(torch_kiln.CaptureError, match=message):
        torch_kiln.compile_generator(model_named(name), MAX_LENGTH)


def test_bad_arguments():
    with pytest.raises(torch_kiln.ArgumentError, match="cannot be pickled or copied"):
        copy.deepcopy(generator("llama")[1])
    with pytest.raises(torch_kiln.ArgumentError, match="not a LlamaModel"):
        torch_kiln.compile_generator(model_named("llama").model)
    with pytest.raises(torch_kiln.ArgumentError, match="not a OptimizedModule"):
        torch_kiln.compile_generator(torch.compile(model_named("llama")))
    with pytest.raises(torch_kiln.ArgumentError, match="max_length must be"):
        torch_kiln.compile_generator(model_named("llama"), max_length=0)


@pytest.mark.exhaustive
def test_a_change_of_dtype_is_followed():
    model = model_named("gpt2")
    lm = torch_kiln.compile_generator(model, MAX_LENGTH)
    model.double()
    actual, _ = assert_generates_alike(model, lm, input_ids=tokens(1, 6))
    assert actual.cache.layers[0].keys.dtype == torch.float64


@pytest.mark.exhaustive
def test_quantised_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = model_named("llama")
    quantize_(model, Int8WeightOnlyConfig())
    assert_generates_alike(model, torch_kiln.compile_generator(model, MAX_LENGTH), input_ids=tokens(1, 6))
