"""Writes what the commands produce."""

import shlex
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .._files import replacing
from .._runtime import arrays
from .._runtime.code import PARAMETER_SCOPE, Code
from .._runtime.interface import DynamicSize, TensorParameter, spelled
from .._runtime.nesting import leaves_by_path
from .._runtime.program import Program
from .._stages import announce
from .._tosa import TARGET_ATTRIBUTE, save_tosa
from ..errors import ArgumentError, FileError
from .sources import Source

_SHOWN_VALUES = 4


def ir_text(module: Any) -> str:
    """Other tools read TOSA only in generic form."""
    return module.operation.get_asm(print_generic_op_form=TARGET_ATTRIBUTE in module.operation.attributes)


def _run_module_flags(program: Program, code: Code) -> list[str]:
    """The --input flags of iree-run-module, with dynamic sizes at 2 or their nearest bound."""
    interface, convention = program.interface, code.convention
    tensors = [
        (spelled(path), x) for path, x in interface.parameters.items() if isinstance(x, TensorParameter)
    ]
    sizes = [size for _, x in tensors for size in x.shape if isinstance(size, DynamicSize)]
    shapes = interface.output_shapes({size.symbol: int(min(max(size.low, 2), size.high)) for size in sizes})
    names = (
        [name for name, _ in tensors]
        + [f"state{number}" for number in range(len(interface.state))]
        + ["seed"]
    )
    flags = [f"--input=@{names[number]}.npy" for number in convention.inputs]
    for number in convention.outputs:
        if (shape := shapes[number]) is not None:
            flags.append("--input=&" + "x".join([*map(str, shape), convention.output_types[number][0]]))
    return flags + ["--input=&i32"] * bool(convention.checks)


def _write_vmfb(program: Program, path: Path) -> str:
    """Writes the weights beside it, and returns the command that runs both."""
    code = program.code
    if not isinstance(code, Code):
        raise ArgumentError(f"the '{code.target.backend}' backend makes no .vmfb")
    device = "local-task" if code.target.backend == "cpu" else code.target.backend
    command = ["iree-run-module", f"--device={device}", f"--module={path}"]
    with replacing(path) as module:
        module.write_bytes(code.binary)
        if code.parameters:
            with replacing(path.with_suffix(".irpa")) as draft:
                try:
                    code.parameter_index().create_archive_file(str(draft))
                except (RuntimeError, ValueError) as error:
                    raise FileError(f"cannot write {path.with_suffix('.irpa')}: {error}") from None
            command.append(f"--parameters={PARAMETER_SCOPE}={path.with_suffix('.irpa')}")
    return shlex.join([*command, "--function=forward", *_run_module_flags(program, code)]) + "\n"


def write(source: Source, path: Path) -> str:
    """Returns what to tell the user."""
    product = source.lowered() if path.suffix in (".mlir", ".tosa") else source.executable()
    announce(f"writing {path.name}")
    if path.suffix == ".vmfb":
        return _write_vmfb(product._main_program(), path)
    if path.suffix == ".kiln":
        product.save(path)
    elif path.suffix == ".tosa":
        save_tosa(product, path)
    else:
        with replacing(path) as draft:
            draft.write_text(ir_text(product), encoding="utf-8")
    return ""


def named_arrays(result: Any) -> dict[str, np.ndarray]:
    """By names like `logits` or `output.1`."""
    named = {}
    for path, leaf in leaves_by_path(result):
        if arrays.is_array(leaf) or isinstance(leaf, int | float):
            parts = path if path and isinstance(path[0], str) else ("output", *path)
            named[".".join(map(str, parts))] = (
                arrays.as_numpy(leaf) if arrays.is_array(leaf) else np.array(leaf)
            )
    return named


def summary(name: str, array: np.ndarray) -> dict[str, Any]:
    first = [f"{float(x):.6g}" if "float" in array.dtype.name else str(x) for x in array.flat[:_SHOWN_VALUES]]
    values = " ".join(first + ["..."] * (array.size > _SHOWN_VALUES))
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), "values": values}


def write_arrays(results: dict[str, np.ndarray], path: Path) -> None:
    if path.suffix == ".npy" and len(results) != 1:
        raise ArgumentError(f"a .npy file holds one array, and the model gave {len(results)}; use .npz")
    with replacing(path) as draft, open(draft, "wb") as file:
        if path.suffix == ".npy":
            np.save(file, *results.values(), allow_pickle=False)
            return
        # numpy.savez would take a result named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
