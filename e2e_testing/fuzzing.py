"""Feeds kiln-opt mutants of the lit tests, and ops with random operands.

python -m e2e_testing.fuzzing --seed 7 --count 100000
"""

import argparse
import functools
import os
import random
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_kiln._compiler.backend.targets import toolchain_for
from torch_kiln._support.kiln_opt import executable, lowerable_operators

ROOT = Path(__file__).parents[1]
_TARGETS = [("cpu", "x86-64-v3"), ("cuda", "sm_80"), ("vulkan", "baseline")]
PIPELINES = [
    "torchdynamo-export-to-torch-backend-pipeline",
    "torch-backend-to-linalg-on-tensors-backend-pipeline",
    "torch-backend-to-tosa-backend-pipeline",
    "torch-backend-to-tosa-backend-pipeline=version=1.0 allow-narrowing check-values prepare-weights",
    "convert-torch-to-linalg",
    "convert-torch-to-tosa",
    "torch-backend-to-stablehlo-backend-pipeline=check-values prepare-weights",
    *(f"pass-pipeline=builtin.module({toolchain_for(*x).pipeline()})" for x in _TARGETS),
]
PASSES = re.findall(r'Pass<"([\w-]+)"', (ROOT / "include/kiln/Passes.td").read_text())
_MARKER = "// -----"
_BATCH, _SECONDS, _MEMORY = 50, 60, 4 << 30
_SIZES = ["1", "2", "3", "4", "?"] * 6 + [
    "0",
    "0",
    "7",
    "64",
    "65537",
    str(2**31),
    str(2**40),
    str(2**63 - 1),
]
_INTEGERS = [0, 1, 2, -1] * 8 + [3, 4, 5, 6, 7, 11, -2, -3, -9, 127, 2**20, 2**31, 2**40, 2**63 - 1, -(2**63)]
_FLOATS = ["0.0", "1.0", "0.5", "-2.5", "1.0e-5", "1.0e300", "0x7FF0000000000000", "0x7FF8000000000000"]
_DTYPES = ["f32"] * 12 + ["si64"] * 4 + "f16 bf16 f64 si32 si8 ui8 i1 complex<f32>".split()
_ODD_DTYPES = "unk si4 ui64 si128 f8E4M3FN complex<f16> complex<i1> !torch.qint8".split()
_ELEMENTS = "f16 f64 f8E5M2 i1 i4 i8 i32 i128 ui8 index complex<f32> vector<2xf32>".split()
_STRINGS = "none tanh floor trunc sum mean amax prod constant reflect same ortho left ab->b".split()
_OTHER_TYPES = [
    f"!torch.{x}" for x in "int float none list<int> vtensor tensor<[2],f32> vtensor<*,f32>".split()
]
_TENSOR = r"!torch\.vtensor<\[[^\]]*\],(?:complex<\w+>|\w+)>"


@functools.cache
def _schemas() -> list[tuple[str, list[str], list[str]]]:
    rows = re.findall(r'\{"(.*?)", "(.*?)", "(.*?)"\}', (ROOT / "lib/Dialect/Torch/Schemas.inc").read_text())
    return [
        (name, re.findall(r"(\S+) \w+(?:, |$)", parameters), results.replace(",", "").split())
        for name, parameters, results in rows
        if name in lowerable_operators() or name.startswith("kiln.")
    ]


@functools.cache
def _lit_tests() -> list[str]:
    texts = [path.read_text() for path in sorted((ROOT / "test").rglob("*.mlir"))]
    parts = [re.sub("//.*", "", part) for text in texts for part in text.split(_MARKER)]
    functions = [x for part in parts for x in re.split(r"\n(?=func\.func)", part) if "func.func" in x]
    return [re.sub(r"^func\.func @\w+", "func.func @forward", x.strip()) for x in functions]


def _tensor(sizes: Sequence[str], dtype: str) -> str:
    return f"!torch.vtensor<[{','.join(sizes)}],{dtype}>"


def _mutant(draw: random.Random) -> str:
    text = draw.choice(_lit_tests())

    def found(pattern: str) -> str:
        return draw.choice(re.findall(pattern, text) or [""])

    def tensor() -> str:
        return _tensor(draw.choices(_SIZES, k=draw.randrange(6)), draw.choice(_DTYPES + _ODD_DTYPES))

    # With `everywhere`, a type changes at each of its uses, so that the text still parses.
    changes = [
        *[(_TENSOR, True, lambda _: tensor())] * 2,
        *[(_TENSOR, True, lambda x: re.sub(r"(?<=[\[,])[\d?]+", lambda _: draw.choice(_SIZES), x, count=1))]
        * 2,
        (_TENSOR, True, lambda _: draw.choice([*_OTHER_TYPES, found(_TENSOR)])),
        (r"(?<=[<x])\d+(?=x)", True, lambda _: draw.choice(_SIZES)),
        (r"(?<=x)f32", True, lambda _: draw.choice(_ELEMENTS)),
        (r"\b(?:f32|f16|si64|si8)\b", True, lambda _: draw.choice(_DTYPES + _ODD_DTYPES)),
        *[(r"(?<=constant\.int )-?\d+", False, lambda _: str(draw.choice(_INTEGERS)))] * 3,
        (r"(?<=constant\.float )\S+", False, lambda _: draw.choice(_FLOATS)),
        (r"(?<=constant\.bool )\w+", False, lambda x: str(x == "false").lower()),
        (r"(?<=torch\.)aten\.[\w.]+", False, lambda _: draw.choice(_schemas())[0]),
        (r"%\w+", False, lambda _: found(r"%\w+")),
        (r".*\n", False, lambda x: x * draw.choice([0, 2])),
        (r"\w+|\S", False, lambda x: draw.choice(["", x + x, found(r"\w+|\S"), "\0", "é"])),
    ]
    for pattern, everywhere, change in draw.choices(changes, k=draw.choice([1, 1, 2, 3])):
        if matches := list(re.finditer(pattern, text)):
            at = draw.choice(matches)
            new = change(at[0])
            text = text.replace(at[0], new) if everywhere else text[: at.start()] + new + text[at.end() :]
    return text


class _RandomOp:
    """A function of one op. Its operands are mostly alike, so that some functions are valid."""

    def __init__(self, draw: random.Random) -> None:
        self._draw, self._arguments, self._lines = draw, list[str](), list[str]()
        self._sizes, self._dtype = draw.choices(_SIZES, k=draw.randrange(6)), draw.choice(_DTYPES)

    def _tensor(self, is_result: bool = False) -> str:
        draw, sizes = self._draw, self._sizes
        sizes = draw.choice(
            [sizes, sizes, sizes, sizes[1:], sizes[1:2], draw.choices(_SIZES, k=draw.randrange(6))]
        )
        dtype = draw.choice([self._dtype] * 5 + ["si64", draw.choice(_DTYPES + _ODD_DTYPES)])
        return _tensor(["?"] * len(sizes) if is_result and draw.random() < 0.7 else sizes, dtype)

    def _defined(self, text: str, spelling: str) -> tuple[str, str]:
        self._lines.append(f"%v{len(self._lines)} = torch.{text}")
        return f"%v{len(self._lines) - 1}", spelling

    def _operand(self, kind: str) -> tuple[str, str]:
        draw = self._draw
        if kind.endswith("?") and draw.random() < 0.5:
            return self._defined("constant.none", "!torch.none")
        kind = kind.removesuffix("?")
        if kind.endswith("[]"):
            count = draw.choice([len(self._sizes), max(len(self._sizes) - 2, 1), draw.randrange(5)])
            items = [self._operand(kind[:-2]) for _ in range(count)]
            element = {"Tensor": "vtensor", "Tensor?": "optional<vtensor>"}.get(kind[:-2], kind[:-2])
            spelling = f"!torch.list<{element if element != 'Scalar' else 'number'}>"
            names, types = (", ".join(item[at] for item in items) for at in (0, 1))
            return self._defined(f"prim.ListConstruct {names} : ({types}) -> {spelling}", spelling)
        kinds = {
            "Scalar": ["int", "float", "bool"],
            "Tensor": ["Tensor"],
            "Any": ["int", "float", "Tensor", "none"],
        }
        kind = draw.choice(kinds.get(kind, [kind]))
        values = {
            "int": _INTEGERS,
            "float": _FLOATS,
            "bool": ["true", "false"],
            "str": [f'"{x}"' for x in _STRINGS],
        }
        if kind == "Tensor" or (kind in values and draw.random() < 0.04):
            name, spelling = (
                f"%a{len(self._arguments)}",
                self._tensor() if kind == "Tensor" else f"!torch.{kind}",
            )
            self._arguments.append(f"{name}: {spelling}")
            return name, spelling
        if kind not in values:
            return self._defined("constant.none", "!torch.none")
        return self._defined(f"constant.{kind} {draw.choice(values[kind])}", f"!torch.{kind}")

    def text(self) -> str:
        name, parameters, returns = self._draw.choice(_schemas())
        operands = list(map(self._operand, parameters))
        names, types = (", ".join(operand[at] for operand in operands) for at in (0, 1))
        other = {"Tensor[]": "list<vtensor>", "int[]": "list<int>", "Scalar": "float", "Any": "int"}
        results = [self._tensor(True) if x == "Tensor" else f"!torch.{other.get(x, x)}" for x in returns]
        defined = f"%r:{len(results)} = " * bool(results)
        self._lines.append(f'{defined}"torch.{name}"({names}) : ({types}) -> ({", ".join(results)})')
        if results == ["!torch.list<vtensor>"]:
            results = [self._tensor(True) for _ in range(self._draw.randrange(1, 4))]
            self._lines.append(
                f"%u:{len(results)} = torch.prim.ListUnpack %r : !torch.list<vtensor> -> {', '.join(results)}"
            )
        results = results[: self._draw.choice([1, 9])]
        returned = ", ".join(f"{self._lines[-1][:2]}#{number}" for number in range(len(results)))
        self._lines.append(f"return {returned} : {', '.join(results)}" if results else "return")
        body = "".join(f"  {line}\n" for line in self._lines)
        return f"func.func @forward({', '.join(self._arguments)}) -> ({', '.join(results)}) {{\n{body}}}"


def _run(text: str, *flags: str) -> tuple[int, str, str]:
    limits = ["prlimit", f"--as={_MEMORY}", f"--cpu={_SECONDS}", "--core=0"]
    command = [*limits, executable(), "--split-input-file", f"--output-split-marker={_MARKER}", *flags]
    command.append("--mlir-disable-threading")
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
    return done.returncode, done.stdout, done.stderr


def fault_in(text: str, pipeline: str) -> str:
    """What is wrong with kiln-opt's answer, which must be an error or valid IR."""
    status, output, errors = _run(text, f"--{pipeline}")
    if status not in (0, 1) or (status == 1 and "error: " not in errors):
        return f"exit status {status}: {errors[:3000]}"
    status, _, errors = _run(f"\n{_MARKER}\n".join(filter(str.strip, output.split(_MARKER))))
    return f"its output is not valid: {errors[:1500]}" if status else ""


def _faults_among(texts: Sequence[str], pipeline: str) -> list[str]:
    text, half = f"\n{_MARKER}\n".join(texts), len(texts) // 2
    if not (fault := fault_in(text, pipeline)):
        return []
    smaller = _faults_among(texts[:half], pipeline) + _faults_among(texts[half:], pipeline) if half else []
    return smaller or [f"// kiln-opt '--{pipeline}'\n{text}\n{fault}"]


def faults(seed: int, count: int) -> Iterator[str]:
    def of_batch(number: int) -> list[str]:
        draw = random.Random(f"{seed} {number}")
        texts = [_mutant(draw) if draw.random() < 0.4 else _RandomOp(draw).text() for _ in range(_BATCH)]
        return _faults_among(texts, draw.choice(PIPELINES if number % 3 else PASSES))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for found in pool.map(of_batch, range(count // _BATCH)):
            yield from found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m e2e_testing.fuzzing", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=10000)
    options, total = parser.parse_args(), 0
    for total, fault in enumerate(faults(options.seed, options.count), 1):
        print(f"// Fault {total}\n{fault}", flush=True)
    raise SystemExit(f"{total} faults" if total else 0)


if __name__ == "__main__":
    main()
