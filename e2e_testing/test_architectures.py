"""Tiny models of many families, with random weights, against eager."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

from .framework import TARGETS, relative_error

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT_MODELS = {
    "llama": lambda: hf.LlamaModel(hf.LlamaConfig(**SMALL, vocab_size=50, num_key_value_heads=1)),
    "bert": lambda: hf.BertModel(hf.BertConfig(**SMALL, vocab_size=50)),
    "t5": lambda: hf.T5EncoderModel(
        hf.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, vocab_size=50)
    ),
}
STATIC_MODELS = {
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**SMALL, image_size=12, patch_size=4)), (2, 3, 12, 12)),
    "convnext": (
        lambda: hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[6, 10], depths=[1, 1])),
        (2, 3, 19, 19),
    ),
    "swin": (
        lambda: hf.SwinModel(
            hf.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
        ),
        (2, 3, 16, 16),
    ),
    "channels_last": (
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1)).to(
            memory_format=torch.channels_last
        ),
        (2, 3, 5, 6),
    ),
    "lstm": (lambda: nn.LSTM(3, 4, bidirectional=True), (3, 2, 3)),
}


def built(build):
    torch.manual_seed(0)
    model = build().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    return model


def padded_text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return torch.randint(50, (batch, length)), mask


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_padded_text_of_any_size(name):
    model, sizes = built(TEXT_MODELS[name]), [Dim("batch"), Dim("length", max=64)]

    def encode(ids, mask):
        return model(ids, attention_mask=mask).last_hidden_state

    compiled = TARGETS["cpu"](encode, padded_text(2, 7), (sizes, sizes))
    for text in (padded_text(2, 2), padded_text(3, 33)):
        assert relative_error(compiled(*text), encode(*text)) < 1e-4


@pytest.mark.parametrize("name", STATIC_MODELS)
def test_static_model(name):
    build, shape = STATIC_MODELS[name]
    model, x = built(build), torch.randn(shape)
    result = TARGETS["cpu"](model, (torch.randn(shape),), None)(x)
    leaves = torch.utils._pytree.tree_leaves
    for actual, expected in zip(leaves(result), leaves(model(x)), strict=True):
        assert relative_error(actual, expected) < 1e-4
