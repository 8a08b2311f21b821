"""Streams an answer from a compiled SmolLM2."""

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_kiln

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
lm = torch_kiln.compile_generator(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), max_length=512)
chat = [{"role": "user", "content": "What does a compiler do?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
lm.generate(**prompt, max_new_tokens=64, streamer=TextStreamer(tokenizer, skip_prompt=True))
