"""Compiles a pretrained sentiment classifier, and compares it with eager PyTorch."""

import statistics
import timeit

import torch
import torch_mlir
import transformers

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT = "The compiler gave exactly the right answer, and gave it sooner than anyone had hoped."

transformers.logging.disable_progress_bar()
model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).eval()
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt")
inputs = (tokens["input_ids"], tokens["attention_mask"])

fast = torch_mlir.compile(model, inputs, backend="cpu")

with torch.inference_mode():
    logits, expected = fast(*inputs).logits, model(*inputs).logits
    error = (logits - expected).abs().max() / expected.abs().max()
    print(f"{TEXT!r} is {model.config.id2label[int(logits.argmax())]} ({logits.softmax(1).max():.1%})")
    print(f"error against eager: {error:.1e} of the largest output")
    for name, engine in {"eager": model, "torch-kiln": fast}.items():
        times = timeit.repeat(lambda engine=engine: engine(*inputs), number=1, repeat=30)
        print(f"{name}: {statistics.median(times) * 1e3:.1f} ms")
    if not error < 1e-4:
        raise SystemExit("the compiled model does not match eager")
