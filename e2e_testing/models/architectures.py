"""Architectures from transformers, in small configurations with random weights."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf
from torch.utils import _pytree as pytree

from ..harness.framework import TARGETS, randomized
from ..harness.outcome import Outcome, outcome_of, quietly

Inputs = dict[str, torch.Tensor]
_VOCABULARY = 64
# Each is given to the configurations that have a field of that name.
_SMALL = {
    **dict.fromkeys("hidden_size d_model n_embd dim emb_dim embed_dim word_embed_proj_dim".split(), 32),
    **dict.fromkeys("embedding_size pooler_hidden_size projection_dim".split(), 32),
    **dict.fromkeys("intermediate_size d_ff d_inner ffn_dim hidden_dim moe_intermediate_size".split(), 48),
    **dict.fromkeys("encoder_ffn_dim decoder_ffn_dim shared_expert_intermediate_size".split(), 48),
    **dict.fromkeys("num_hidden_layers num_layers n_layer n_layers num_decoder_layers".split(), 1),
    **dict.fromkeys("encoder_layers decoder_layers".split(), 1),
    **dict.fromkeys("num_attention_heads num_heads n_head n_heads".split(), 4),
    **dict.fromkeys(
        "encoder_attention_heads decoder_attention_heads num_experts num_local_experts".split(), 4
    ),
    **dict.fromkeys("num_key_value_heads num_experts_per_tok".split(), 2),
    **dict.fromkeys("head_dim d_kv d_head patch_size".split(), 8),
    **dict.fromkeys("bos_token_id eos_token_id decoder_start_token_id cls_token_id sep_token_id".split(), 2),
    **{"vocab_size": _VOCABULARY, "pad_token_id": 1, "image_size": 32, "use_cache": False},
    **{"max_position_embeddings": 64, "sliding_window": 4, "rotary_dim": 4},
}


def padded_text(batch: int = 2, length: int = 8) -> Inputs:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(3, _VOCABULARY, (batch, length)), "attention_mask": mask}


def _target_text() -> Inputs:
    return {"decoder_input_ids": torch.randint(3, _VOCABULARY, (2, 5))}


def _images() -> Inputs:
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


@dataclass(frozen=True)
class _Architecture:
    draw: Callable[[], Inputs]
    options: dict[str, Any] = field(default_factory=dict)


ARCHITECTURES: dict[str, _Architecture] = {}


def _add(names: str, draw: Callable[[], Inputs], **options: Any) -> None:
    ARCHITECTURES.update(dict.fromkeys(names.split(), _Architecture(draw, options)))


_add("bert roberta distilbert albert electra mpnet mobilebert roformer convbert modernbert", padded_text)
_add("deberta deberta-v2", padded_text, relative_attention=True, pos_att_type=["c2p", "p2c"])
_add("xlnet xlm layoutlm", padded_text)
_add("fnet", lambda: {"input_ids": padded_text()["input_ids"]})
_add("gpt2 gptj gpt_neox gpt_bigcode codegen opt bloom falcon mpt llama mistral mixtral", padded_text)
_add("qwen2 qwen3 qwen3_moe gemma gemma2 phi phi3 olmo2 stablelm starcoder2 cohere granite", padded_text)
_add("gpt_neo", padded_text, attention_types=[[["local"], 1]], window_size=4)
_add("mamba", padded_text, state_size=4)
_add("t5 mt5 bart mbart marian pegasus m2m_100 blenderbot", lambda: padded_text() | _target_text())
_add("vit deit beit dinov2 clip_vision_model siglip_vision_model", _images)
_add("swin swinv2", _images, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4, patch_size=2)
_add("resnet regnet", _images, hidden_sizes=[16, 32], depths=[1, 1], groups_width=8)
_add("convnext convnextv2", _images, hidden_sizes=[6, 10], depths=[1, 1], num_stages=2, patch_size=4)
_add("mobilenet_v1", _images, depth_multiplier=0.25)
_add("poolformer", _images, hidden_sizes=[8, 16], depths=[1, 1], num_encoder_blocks=2)
_add(
    "segformer",
    _images,
    hidden_sizes=[8, 16],
    depths=[1, 1],
    num_encoder_blocks=2,
    num_attention_heads=[1, 2],
)
_add("yolos", _images, image_size=[48, 40], num_detection_tokens=4, num_hidden_layers=2)
_add(
    "wav2vec2 hubert wavlm",
    lambda: {"input_values": torch.randn(2, 200)},
    **{"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2]},
    **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
)
_add(
    "whisper",
    lambda: {"input_features": torch.randn(2, 8, 20)} | _target_text(),
    **{"num_mel_bins": 8, "max_source_positions": 10},
)


def build(name: str, adjust: Callable[[str, Any], Any] = lambda key, value: value) -> torch.nn.Module:
    torch.manual_seed(zlib.crc32(name.encode()))
    fields = hf.AutoConfig.for_model(name).to_dict()
    small = {key: value for key, value in _SMALL.items() if key in fields}
    options = {key: adjust(key, value) for key, value in (small | ARCHITECTURES[name].options).items()}
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(name, **options))
    # The initial weights are so small that attention is uniform, and activations die away.
    for parameter in model.requires_grad_(False).parameters():
        if parameter.dim() > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
    return randomized(model)


def enlarged(name: str) -> tuple[torch.nn.Module, Inputs]:
    """Eight times as wide, with longer texts and larger images, so that its kernels have work to time."""

    def adjust(key: str, value: Any) -> Any:
        if key == "image_size":
            return pytree.tree_map(lambda side: 4 * side, value)
        is_scaled = re.search("size|dim|width|^d_|n_embd|max_position", key)
        if is_scaled and not re.search("vocab|patch|window|state", key):
            return pytree.tree_map(lambda size: 8 * size, value)
        return value

    repeats = {2: (1, 8), 3: (1, 1, 1), 4: (1, 1, 4, 4)}
    return build(name, adjust), {
        key: x.repeat(repeats[x.dim()]) for key, x in ARCHITECTURES[name].draw().items()
    }


def assert_outputs_match(compiled: Callable[..., Any], model: Callable[..., Any], inputs: Any) -> None:
    with torch.no_grad():
        actual, expected = (pytree.tree_leaves(call(inputs)) for call in (compiled, model))
    assert len(actual) == len(expected) > 0
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * float(wanted.abs().max()))


def compare(model: torch.nn.Module, draw: Callable[[], Inputs], target: str) -> Outcome:
    def call(inputs: Inputs) -> Any:
        return model(**inputs)

    return outcome_of(lambda: assert_outputs_match(TARGETS[target](call, (draw(),), None), call, draw()))


def check(name: str, target: str) -> Outcome:
    with quietly():
        return compare(build(name), ARCHITECTURES[name].draw, target)
