"""Whole models against eager, on inputs other than their examples."""

import pytest
import torch
import transformers as hf
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import torch_kiln

from ..harness.framework import TARGETS, randomized
from ..harness.matching import relative_error
from ..harness.reference_model import run_module
from ..harness.substitute_sizes import substitute_sizes
from ..models.workloads import WORKLOADS, MainOutput

SLOW = pytest.mark.exhaustive
TEXT_SIZES = ([Dim("batch"), Dim("length", max=512)],)


THROUGH_TOSA = ("resnet50", "minilm", "distilgpt2", "deberta")


def slow(names):
    return [pytest.param(name, marks=SLOW) for name in sorted(names)]


def assert_close(compiled, model, batch):
    with torch.no_grad():
        assert relative_error(compiled(batch), model(batch)) < 1e-4


def load(name):
    torch.manual_seed(0)
    return WORKLOADS[name].load(), WORKLOADS[name].draw_input


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", WORKLOADS)
def test_model(name):
    model, draw = load(name)
    assert_close(torch_kiln.compile(model, (draw(),)), model, draw())


@pytest.mark.parametrize(
    "name", ["minilm", pytest.param("distilgpt2", marks=SLOW), pytest.param("deberta", marks=SLOW)]
)
def test_dynamic_batch_and_length(name):
    model, draw = load(name)
    compiled = torch_kiln.compile(model, (draw(),), dynamic_shapes=TEXT_SIZES)
    for shape in ((2, 17), (3, 40)):
        assert_close(compiled, model, torch.randint(5, 20000, shape))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("version", ["1.0", pytest.param(None, marks=SLOW)])
@pytest.mark.parametrize("name", [*THROUGH_TOSA, *slow(WORKLOADS.keys() - THROUGH_TOSA)])
def test_model_through_tosa(name, version):
    model, draw = load(name)
    assert_close(torch_kiln.compile(model, (draw(),), output_type="tosa", tosa_target=version), model, draw())


@pytest.mark.parametrize("version", ["1.0", pytest.param(None, marks=SLOW)])
def test_sequence_classifier_from_make_fx(version):
    options = {"pad_token_id": 0, "use_cache": False}
    model = MainOutput(
        hf.AutoModelForSequenceClassification.from_pretrained("distilbert/distilgpt2", **options)
    ).eval()
    example, padded = torch.randint(5, 20000, (2, 2, 12))
    padded[1, 7:] = 0
    graph = make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(example)
    assert_close(
        torch_kiln.compile(graph, (example,), output_type="tosa", tosa_target=version), model, padded
    )


def test_resnet50_stays_channels_last_in_tosa():
    model, draw = load("resnet50")
    module = torch_kiln.lower(model, (draw(),), output_type="tosa")
    ops = list(module.body.operations[0].entry_block.operations)
    names = [op.operation.name for op in ops]
    assert names.count("tosa.transpose") == 1 and "tosa.rsqrt" not in names
    convolutions = [op for op in ops if op.operation.name == "tosa.conv2d"]
    assert len(convolutions) == 53
    assert {op.operands[index].owner.name for op in convolutions for index in (1, 2)} == {"tosa.const"}
    assert (
        module.operation.attributes["kiln.tosa_target"].value
        == "version=1.0 profiles=pro_fp extensions=none level=8k"
    )


def small_transformer():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.DebertaConfig(relative_attention=True, pos_att_type=["c2p", "p2c"], vocab_size=50, **sizes)
    return MainOutput(hf.DebertaModel(config)), torch.randint(50, (2, 9))


def small_cnn():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    return MainOutput(hf.ResNetForImageClassification(config)), torch.randn(2, 3, 32, 32)


def small_decoder():
    config = hf.GPT2Config(
        n_layer=1, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    return MainOutput(hf.GPT2LMHeadModel(config)), torch.randint(50, (2, 9))


@pytest.mark.parametrize("build", [small_transformer, small_cnn])
def test_on_the_reference_model(build):
    model, batch = build()
    assert_close(TARGETS["reference_model"](randomized(model), None, None), model, batch)


@pytest.mark.parametrize("build", [small_transformer, small_decoder])
def test_dynamic_tosa_on_the_reference_model(build):
    model, example = build()
    module = torch_kiln.lower(randomized(model), (example,), output_type="tosa", dynamic_shapes=TEXT_SIZES)
    substitute_sizes(module, [(3, 14)])
    assert_close(lambda ids: run_module(module, [ids], [torch.float32])[0], model, torch.randint(50, (3, 14)))
