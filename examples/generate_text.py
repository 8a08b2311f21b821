"""Generates text with a compiled SmolLM2 and its key-value cache, and compares it with eager PyTorch."""

import time

import torch
import transformers

import torch_kiln

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What does a compiler do?"
NEW_TOKENS, CAPACITY = 32, 128


class Decoder(torch.nn.Module):
    """Gives the token that follows. The cache is in buffers, which each call updates."""

    def __init__(self, model: transformers.PreTrainedModel, capacity: int) -> None:
        super().__init__()
        config = model.config
        self.model, self.cache = model, transformers.StaticCache(config, capacity)
        self.cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, "cpu")
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{number}", getattr(layer, name))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, cache=self.cache, logits_to_keep=1).logits.argmax(-1)


def load_model() -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()


def main() -> None:
    transformers.logging.disable_progress_bar()
    model = load_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    step = torch_kiln.compile(Decoder(model, CAPACITY), (prompt[:, :1],))

    start = time.perf_counter()
    for token in prompt.split(1, dim=1):
        tokens = [step(token)]
    while len(tokens) < NEW_TOKENS and tokens[-1] != tokenizer.eos_token_id:
        tokens.append(step(tokens[-1]))
    seconds = (time.perf_counter() - start) / (prompt.size(1) + len(tokens) - 1)

    answer = torch.cat(tokens, 1)
    print(f"{QUESTION}\n{tokenizer.decode(answer[0])}\n({1 / seconds:.0f} tokens a second)")
    expected = model.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKENS)
    if not torch.equal(answer, expected[:, prompt.size(1) :]):
        raise SystemExit(f"eager says something else: {tokenizer.decode(expected[0, prompt.size(1) :])}")
    print("Eager PyTorch gives the same text.")


if __name__ == "__main__":
    main()
