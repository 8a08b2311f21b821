"""Fine-tunes distilgpt2 on a text file, with Hugging Face's Trainer and the "kiln" backend."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

import torch_kiln

NAME, LENGTH, BATCH = "distilbert/distilgpt2", 64, 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", help="a folder for the trained model")
options = parser.parse_args()

transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)
model.loss_type = "ForCausalLM"
words = " ".join(options.text.read_text(encoding="utf-8").split())
tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(words, verbose=False)["input_ids"])
if len(tokens) < LENGTH * BATCH:
    raise SystemExit(f"{options.text} has {len(tokens)} tokens, and a batch takes {LENGTH * BATCH}")
blocks = tokens.unfold(0, LENGTH, LENGTH).contiguous()


@torch.no_grad()
def loss_in_eager() -> float:
    return float(model.eval()(blocks[:8], labels=blocks[:8]).loss)


before = loss_in_eager()
torch_kiln.register_with_accelerate()
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        torch_compile_backend="kiln",
        max_steps=options.steps,
        per_device_train_batch_size=BATCH,
        dataloader_drop_last=True,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in blocks]
    ).train()
after = loss_in_eager()
print(f"loss on the start of the text: {before:.2f} before, {after:.2f} after")
if options.output:
    model.save_pretrained(options.output)
if not after < before:
    raise SystemExit("training did not lower the loss")
