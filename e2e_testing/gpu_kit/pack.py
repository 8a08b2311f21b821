"""Compiles the kit's jobs, and gathers the code that runs them."""

import copy
import dataclasses
import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import torch_kiln
from torch_kiln._compiler.backend.targets import CPUS
from torch_kiln._runtime import arrays, hardware
from torch_kiln._runtime.nesting import TreeResults
from torch_kiln._runtime.weights import CodeWithoutWeights

from ..harness.framework import Case, compile_case, inputs_of, on, save_for
from .check import Call, CaseJob
from .race import Compiled, Graph, ModelJob
from .storage import Seeded, write_job

# A larger input repeats itself, and so compresses. The period is prime, unlike any stride.
_MOST_DRAWN, _PERIOD = 1 << 15, 4099
_MOST_STORED_WEIGHTS = 2048
_PACKAGES = ("iree-base-runtime", "ml_dtypes", "msgspec", "xxhash")
_SOURCES = {
    Path(torch_kiln.__file__).parent: ["*.py", "_runtime/**/*.py", "_support/*.py", "_integrations/*.py"],
    Path(__file__).parents[1]: ["__init__.py", "gpu_kit/*.py", "harness/*.py", "benchmark/*.py"],
}
_SCRIPT = """\
import os
import shutil
import sys
import tempfile
from pathlib import Path

# Otherwise importing Inductor starts CUDA's driver, which the forked workers then cannot use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

with tempfile.TemporaryDirectory() as packages:
    shutil.unpack_archive(Path(__file__).with_name("packages.zip"), packages)
    sys.path.insert(0, packages)
    from e2e_testing.gpu_kit.run import main

    main(Path(__file__).parent)
"""


def _repetitive(x: torch.Tensor) -> torch.Tensor:
    return x.flatten()[torch.arange(x.numel()) % _PERIOD].view(x.shape) if x.numel() > _MOST_DRAWN else x


def _without_ir(path: Path) -> bytes:
    """A file's IR serves only to profile it, and is a large part of it."""
    loaded = torch_kiln.load(path)
    for program in loaded.programs:
        program.code.source = b""
    loaded.save(path)
    return path.read_bytes()


@torch.no_grad()
def pack_case(path: Path, case: Case, targets: Mapping[str, str]) -> None:
    """`targets` are by backend."""
    files = {}
    for backend, target in targets.items():
        model, compiled = compile_case(case, on(backend, target=target))
        all_inputs = [list(map(_repetitive, drawn)) for drawn in inputs_of(case)]
        with tempfile.TemporaryDirectory() as folder:
            save_for(compiled, all_inputs, saved := Path(folder, "case.kiln"))
            files[backend] = _without_ir(saved)
    calls = []
    for inputs in all_inputs:
        changed = copy.deepcopy(inputs)
        calls.append(Call(inputs, copy.deepcopy(pytree.tree_leaves((model(*changed), changed)))))
    write_job(path, CaseJob(files, calls), {})


def _reseed(model: torch.nn.Module, draw: Callable[[], torch.Tensor]) -> list[Seeded]:
    """Gives each large weight random values with the mean and deviation that it had."""
    recipes = []
    for name, weight in model.named_parameters():
        if weight.numel() > _MOST_STORED_WEIGHTS:
            statistics = float(weight.mean()), float(weight.std())
            recipes.append(Seeded(zlib.crc32(name.encode()), tuple(weight.shape), *statistics))
            weight.copy_(recipes[-1].draw())
    torch.optim.swa_utils.update_bn([torch.cat([draw() for _ in range(4)])], model)
    # With exact statistics, a deep network of random weights would magnify each rounding error.
    for name, statistic in model.named_buffers():
        if name.endswith("running_var"):
            statistic.mul_(1.2)
    return recipes


def _graph(model: torch.nn.Module, batch: torch.Tensor) -> Graph:
    exported = torch.export.export(model, (batch,))
    graph, values, tensors = exported.graph, exported.state_dict | exported.constants, {}
    for node, spec in zip(list(graph.nodes), exported.graph_signature.input_specs, strict=False):
        if spec.target:
            tensors[node.name] = values[spec.target].detach().clone()
            node.op, node.target = "get_attr", node.name
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    output = graph.output_node()
    output.args = output.args[0]
    return Graph(graph.python_code("self").src, tensors)


def compiled_for(model: torch.nn.Module, batch: torch.Tensor, backend: str, target: str | None) -> Compiled:
    """Its weights are prepared by code that any machine with AVX2 runs."""
    with (
        mock.patch.object(hardware, "cpu_features", lambda: frozenset(CPUS["x86-64-v3"].features)),
        mock.patch.object(CodeWithoutWeights, "with_weights", autospec=True) as with_weights,
    ):
        compiled = torch_kiln.compile(model, (batch,), backend=backend, target=target)
    interface = compiled._main_program().interface
    interface = dataclasses.replace(interface, results=TreeResults(interface.results.as_tree()))
    parameters = [x.replace(annotation=x.empty) for x in compiled._signature.parameters.values()]
    return Compiled(type(compiled._signature)(parameters), interface, *with_weights.call_args.args)


@torch.no_grad()
def pack_model(
    path: Path,
    model: torch.nn.Module,
    draw: Callable[[], torch.Tensor],
    dtype: torch.dtype,
    compilers: Mapping[str, Callable[[Any, torch.Tensor], Compiled]],
) -> None:
    recipes, batch = _reseed(model, draw), draw()
    graph = in_float32 = _graph(model, batch)
    if dtype != torch.float32:
        model, batch = model.to(dtype), batch.to(dtype) if batch.is_floating_point() else batch
        graph = _graph(model, batch)
        recipes += [dataclasses.replace(recipe, dtype=dtype) for recipe in recipes]
    job = ModelJob(graph, batch, in_float32, {name: make(model, batch) for name, make in compilers.items()})
    write_job(path, job, {arrays.checksum(recipe.draw()): recipe for recipe in recipes})


def _gather_packages(folder: Path, python: str) -> None:
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES]
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 27, 28)]
    flags = ["--quiet", "--no-deps", "--no-compile", f"--python-version={python}", *platforms]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, f"--target={folder}", *pins], check=True)
    # IREE's tools and its build for tracing are most of its size.
    shutil.rmtree(folder / "iree/_runtime_libs_tracy")
    for tool in folder.glob("iree/_runtime_libs/iree-*"):
        tool.unlink()
    for package, patterns in _SOURCES.items():
        for source in (x for pattern in patterns for x in package.glob(pattern)):
            (copied := folder / source.relative_to(package.parent)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copied)


def pack_runner(kit: Path, python: str) -> None:
    """The script, and all that it imports but torch and NumPy."""
    with tempfile.TemporaryDirectory() as folder:
        _gather_packages(Path(folder), python)
        shutil.make_archive(str(kit / "packages"), "zip", folder)
    (kit / "run.py").write_text(_SCRIPT)
