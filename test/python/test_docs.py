"""Runs every example of the README and the manual, with small stand-ins for the names that they assume."""

import contextlib
import copy
import functools
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_mlir
from torch import nn

import torch_kiln
from e2e_testing.models import generators
from e2e_testing.models.quantised import pt2e
from torch_kiln._compiler.backend.targets import toolchain_for
from torch_kiln._frontend.decompositions import registry
from torch_kiln._support.kiln_opt import executable

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(found[1], found[2], id=f"{page.stem}-{found.string.count(chr(10), 0, found.start()) + 1}")
    for page in PAGES
    for found in re.finditer(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    if found[1]
]
MODELS = """
import torch
def resnet():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 7, 32), torch.nn.Flatten())
"""


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 4)

    def forward(self, x, mask=None):
        return self.linear(x if mask is None else x * mask)


@torch.library.custom_op("mine::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: float) -> torch.Tensor:
    return x * by


def run_python(text):
    model, x = Model().eval(), torch.randn(2, 64)
    names = {
        "copy": copy,
        "torch": torch,
        "torch_kiln": torch_kiln,
        "torch_mlir": torch_mlir,
        "F": F,
        "aten": torch.ops.aten,
    }
    names |= {"model": pt2e(model, "xnnpack", [x]) if "quantize_per_tensor" in text else model}
    names |= {"x": x, "mask": x > 0, "resnet50": model, "image": x, "batches": [(x, torch.tensor([0, 3]))]}
    with contextlib.ExitStack() as stack:
        if "from_pretrained" in text:
            tokenizer = generators.word_tokenizer("{{ messages[0].content }}")
            stand_ins = {"AutoModelForCausalLM": generators.model_named("llama"), "AutoTokenizer": tokenizer}
            for name, x in stand_ins.items():
                stack.enter_context(mock.patch(f"transformers.{name}.from_pretrained", return_value=x))
        if "import jax" in text:
            # It would warn in each later test that forks.
            stack.enter_context(mock.patch("os.register_at_fork"))
        exec(text, names)


def run_commands(text):
    model, x = Model().eval(), torch.randn(2, 64)
    Path("models.py").write_text(MODELS)
    np.save("image.npy", np.ones((1, 3, 224, 224), np.float32))
    np.save("x.npy", x.numpy())
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    torch_kiln.compile(model, (x,)).save("model.kiln")
    for name in ("in.mlir", "test.mlir"):
        Path(name).write_text(str(torch_kiln.lower(model, (x,))))
    if "lm.kiln" in text:
        generators.generator("llama")[1].save("lm.kiln", tokenizer=generators.word_tokenizer())
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(["bash", "-ec", text], check=True, env=os.environ | {"PATH": path}, stdout=subprocess.PIPE)


@functools.cache
def traced_matmul():
    """The IR after each pass for the model of codegen.md, with spaces collapsed."""
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU())
    torch_kiln.compile(model, (torch.randn(48, 256),), target="x86-64-v3", keep_ir="ir")
    passes = f"--pass-pipeline=builtin.module(symbol-dce,{toolchain_for('cpu', 'x86-64-v3').pipeline()})"
    command = [executable(), "ir/02-imported.mlir", passes, "--mlir-print-ir-after-all"]
    return " ".join(subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).split())


def check_developer_command(line):
    """These take minutes, or run this test. So a script must exist, and a module accept its arguments."""
    program, *arguments = shlex.split(line, comments=True)
    if program.endswith("python"):
        command = [Path(sysconfig.get_path("scripts"), "python"), *arguments, "--help"]
        usage = subprocess.check_output(command, cwd=ROOT, text=True)
        assert all(flag in usage for flag in arguments if flag.startswith("--"))
    else:
        assert os.access(ROOT / program, os.X_OK)


@pytest.mark.parametrize(("language", "text"), BLOCKS)
def test_example(language, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if language == "cpp" or text.startswith(("@decomposes", "case(")):
        files = [*ROOT.glob("lib/**/*.cpp"), *ROOT.glob("e2e_testing/cases/*.py")]
        files += Path(registry.__file__).parent.rglob("*.py")
        sources = " ".join(" ".join(path.read_text().split()) for path in files)
        for excerpt in text.split("\n\n"):
            assert " ".join(excerpt.split()) in sources
    elif language == "mlir":
        rest = traced_matmul()
        for piece in re.split("[…\n]", text):
            rest = rest[rest.index(" ".join(piece.split())) :]
    elif language == "python":
        run_python(text)
    elif text.startswith(("tools/", ".venv/")):
        for line in text.splitlines():
            check_developer_command(line)
    else:
        assert language in ("sh", "console")
        run_commands(text.removeprefix("$ "))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
