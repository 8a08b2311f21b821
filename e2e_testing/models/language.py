"""Language models at their full size, and text for them."""

import pydoc_data.topics
from collections.abc import Callable

import torch
import transformers as hf

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(tokenizer: str, count: int) -> torch.Tensor:
    """The first tokens of Python's reference on its data model."""
    text = " ".join(pydoc_data.topics.topics["specialnames"].split())
    encode = hf.AutoTokenizer.from_pretrained(tokenizer).encode
    return torch.tensor(encode(text, verbose=False)[:count])


def _smollm2() -> hf.PreTrainedModel:
    return hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).eval()


def _random_qwen() -> hf.PreTrainedModel:
    config = hf.Qwen2Config(
        vocab_size=151936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return hf.Qwen2ForCausalLM(config).eval()


LANGUAGE_MODELS: dict[str, Callable[[], hf.PreTrainedModel]] = {
    "smollm2-135m": _smollm2,
    "qwen2.5-0.5b-random": _random_qwen,
}
"""Both read SmolLM2's tokens."""
