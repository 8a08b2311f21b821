"""Models in fewer bits than float32: their speed, and the accuracy that they lose."""

import copy
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import torch_kiln

from ..harness.outcome import quietly
from ..models.language import prose
from ..models.quantised import pt2e
from ..models.workloads import WORKLOADS
from .engines import ENGINES, OURS, Subject
from .races import Row, Settings, loaded
from .timing import median_seconds

_CALIBRATION, _TRIALS = 8, 32
_INT8_ROWS = [("resnet50", "static"), ("minilm", "static"), ("minilm", "dynamic")]


def _samples(model: Any, count: int) -> list[torch.Tensor]:
    """Crops of matplotlib's sample photograph, or passages of 128 tokens."""
    if model.inner.main_input_name == "input_ids":
        return list(prose(model.inner.name_or_path, 128 * count).view(count, 1, 128))
    from matplotlib import cbook, image

    photograph = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1)
    corners = torch.randint(min(photograph.shape[1:]) - 224, (count, 2)).tolist()
    return [(photograph[None, :, y : y + 224, x : x + 224] / 255 - 0.45) / 0.225 for y, x in corners]


def _quantised_for_peers(subject: Subject, scheme: str, batches: Sequence[torch.Tensor]) -> Subject:
    """By ONNX Runtime's quantizer, whose files OpenVINO also runs in int8."""
    import onnx
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):
        name = onnx.load(subject.onnx_file, load_external_data=False).graph.input[0].name
        remaining = iter(batches)

        def get_next(self) -> Any:
            return next(({self.name: x.numpy()} for x in self.remaining), None)

    result = copy.copy(subject)
    result.onnx_file = f"{subject.onnx_file}.{scheme}.onnx"
    files = (subject.onnx_file, result.onnx_file)
    # Without VNNI, the peers' sums of two products saturate unless the weights have 7 bits.
    options = {"per_channel": True, "reduce_range": "vnni" not in Path("/proc/cpuinfo").read_text()}
    if not subject.example.is_floating_point():
        options["op_types_to_quantize"] = ["MatMul"]
    with quietly():
        if scheme == "dynamic":
            quantization.quantize_dynamic(*files, **options)
        else:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(*files, Batches(), activation_type=unsigned, **options)
    return result


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> str:
    return f"{(actual.float() - expected).norm() / expected.norm():.1%}"


def int8(settings: Settings) -> Iterator[Row]:
    for name, scheme in _INT8_ROWS:
        if name not in settings.models:
            continue
        model = loaded(name)
        samples = _samples(model, _CALIBRATION + _TRIALS)
        batches, trials = samples[:_CALIBRATION], samples[_CALIBRATION:]
        subject = Subject(model, batches[0])
        ours = pt2e(model, "x86" if scheme == "static" else "x86_dynamic", batches)
        calls = {f"{OURS}, float32": ENGINES[OURS](subject), OURS: torch_kiln.compile(ours, (batches[0],))}
        if peers := [peer for peer in settings.peers if peer in ("ONNX Runtime", "OpenVINO")]:
            theirs = _quantised_for_peers(subject, scheme, batches)
            calls |= {peer: ENGINES[peer](theirs) for peer in peers}
        racing = {engine: functools.partial(call, trials[0]) for engine, call in calls.items()}
        seconds = median_seconds(racing, settings.turns)
        expected = torch.cat([model(x) for x in trials])
        for engine, call in {**calls, "eager": ours}.items():
            actual = torch.cat([torch.as_tensor(call(x)).clone() for x in trials])
            same = int((actual.argmax(-1) == expected.argmax(-1)).sum())
            yield {
                "Model": f"{name}, {scheme}",
                "Engine": engine,
                "ms": seconds[engine] * 1e3 if engine in seconds else "",
                "Speed": seconds[f"{OURS}, float32"] / seconds[engine] if engine in seconds else "",
                "Error": _distance(actual, expected),
                "Same top-1": f"{same} of {_TRIALS}" if expected.dim() == 2 else "",
            }


def half(settings: Settings) -> Iterator[Row]:
    for name in settings.among(WORKLOADS):
        model = loaded(name)
        example = WORKLOADS[name].draw_input()
        calls = {}
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            x = example.to(dtype) if example.is_floating_point() else example
            compiled = torch_kiln.compile(copy.deepcopy(model).to(dtype), (x,))
            calls[str(dtype).removeprefix("torch.")] = functools.partial(compiled, x)
        seconds = median_seconds(calls, settings.turns)
        speeds = {f"Speed, {dtype}": seconds["float32"] / seconds[dtype] for dtype in list(calls)[1:]}
        yield {"Model": name, **{dtype: time * 1e3 for dtype, time in seconds.items()}, **speeds}
