"""Times a Hugging Face model of Llama's or Qwen2's architecture on llama.cpp."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import llama_build

FLASH_ATTENTION = ("on", "off")


def _write_gguf(model: Any, path: Path) -> None:
    """For timing alone: it has no tokenizer, and Llama's rotary pairs stay in transformers' order."""
    import gguf

    config = model.config
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _run(tool: Path, *arguments: object) -> str:
    done = subprocess.run([tool, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{tool} failed:\n{done.stderr[-2000:]}")
    return done.stdout


class LlamaCpp:
    """`kind` is F32 or a type of llama-quantize. The files of the model `name` are made once, in `cache`."""

    def __init__(self, cache: Path, name: str, model: Any, kind: str, threads: int) -> None:
        self._tools, self._threads = llama_build.tools(cache), threads
        whole, self.file = cache / f"{name}.F32.gguf", cache / f"{name}.{kind}.gguf"
        unfinished = cache / f"{name}.part"
        if not whole.exists():
            _write_gguf(model, unfinished)
            unfinished.rename(whole)
        if not self.file.exists():
            _run(self._tools / "llama-quantize", whole, unfinished, kind, threads)
            unfinished.rename(self.file)

    def rates(
        self, flash_attention: Sequence[str], depth: int, prompt: int, new: int, repeats: int
    ) -> dict[str, list[float]]:
        """Tokens a second for each setting, to read `prompt` tokens or decode `new` ones after `depth`."""
        options = {"m": self.file, "t": self._threads, "d": depth, "p": prompt, "n": new, "r": repeats}
        options |= {"fa": ",".join(flash_attention), "o": "json"}
        words = [word for name, value in options.items() for word in (f"-{name}", value)]
        tests = json.loads(_run(self._tools / "llama-bench", *words))
        return {setting: test["samples_ts"] for setting, test in zip(flash_attention, tests, strict=True)}
