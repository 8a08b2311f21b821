"""Small random models that generate text, and a tokenizer for them."""

import functools
from typing import Any

import tokenizers
import torch
import transformers

import torch_kiln

VOCABULARY, MAX_LENGTH = 96, 40

_LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _LLAMA | {"num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "init_std": 0.3,
    "decoder_start_token_id": 1,
}
_BART |= {f"{x}_attention_heads": 4 for x in ("encoder", "decoder")}
_BART |= {f"{x}_ffn_dim": 64 for x in ("encoder", "decoder")}
_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "phi3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 5},
    "gemma3": _GROUPED
    | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": _GROUPED | {"num_local_experts": 4, "num_hidden_layers": 1},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4},
    "deepseek_v3": _LLAMA
    | _EXPERTS
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    | {"first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 16}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "gpt_neox": _LLAMA,
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "opt": _LLAMA | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 8}
    | {"attention_types": [[["global", "local"], 1]]},
    "moshi": _GROUPED | {"ffn_dim": 64, "sliding_window": 5},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 0, "initializer_factor": 2.0},
    "bart": _BART | {"forced_eos_token_id": None},
    "whisper": _BART
    | {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": MAX_LENGTH}
    | {"begin_suppress_tokens": None},
}
_CLASSES = dict.fromkeys(("t5", "bart"), "AutoModelForSeq2SeqLM") | {"whisper": "AutoModelForSpeechSeq2Seq"}


def model_named(name: str) -> Any:
    """Its weights are large enough for each token to depend on the context. It never ends its text."""
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1}
    kind = "gemma3_text" if name == "gemma3" else name
    config = transformers.AutoConfig.for_model(kind, eos_token_id=2, **common, **_CONFIGS[name])
    torch.manual_seed(0)
    model = getattr(transformers, _CLASSES.get(name, "AutoModelForCausalLM")).from_config(config).eval()
    model.generation_config.eos_token_id = 2 if name == "whisper" else None
    return model


@functools.cache
def generator(name: str) -> tuple[Any, Any]:
    """The model, and the model compiled."""
    model = model_named(name)
    return model, torch_kiln.compile_generator(model, max_length=MAX_LENGTH)


def word_tokenizer(chat_template: str | None = None) -> Any:
    """Token 5 is the word `w5`."""
    words = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
    )


def byte_tokenizer() -> Any:
    """Like Llama 2's for characters that it does not know: token n is the byte n. Token 256 is a space."""
    words = [*(f"<0x{n:02X}>" for n in range(256)), "\u2581"]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(words)}, [], byte_fallback=True)
    core, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    core.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)
