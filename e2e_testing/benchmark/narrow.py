"""Models in fewer bits than float32: their speed, and the accuracy that they lose."""

import copy
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import torch_kiln
from torch_kiln._runtime.hardware import cpu_features

from ..harness.outcome import quietly
from ..models.language import prose
from ..models.workloads import WORKLOADS
from .engines import ENGINES, OURS, Call, Subject, imported_openvino, on_openvino
from .races import Row, Settings, loaded
from .timing import median_seconds

_CALIBRATION, _TRIALS = 8, 32
_MODELS = ["resnet50", "mobilenet_v2", "vit", "minilm"]


def _samples(model: Any, count: int) -> list[torch.Tensor]:
    """Crops of matplotlib's sample photograph, or passages of 128 tokens."""
    if model.inner.main_input_name == "input_ids":
        return list(prose(model.inner.name_or_path, 128 * count).view(count, 1, 128))
    from matplotlib import cbook, image

    photograph = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1)
    corners = torch.randint(min(photograph.shape[1:]) - 224, (count, 2)).tolist()
    crops = [photograph[None, :, y : y + 224, x : x + 224].contiguous() for y, x in corners]
    return [(crop / 255 - 0.45) / 0.225 for crop in crops]


def _int8_on_onnx_runtime(subject: Subject, batches: Sequence[torch.Tensor], is_transformer: bool) -> Call:
    """By its own quantizer: dynamic for transformers, as its manual advises, and otherwise static."""
    import onnx
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):
        name = onnx.load(subject.onnx_file, load_external_data=False).graph.input[0].name
        remaining = iter(batches)

        def get_next(self) -> Any:
            return next(({self.name: x.numpy()} for x in self.remaining), None)

    result = copy.copy(subject)
    result.onnx_file = f"{subject.onnx_file}.int8.onnx"
    files = (subject.onnx_file, result.onnx_file)
    # Without VNNI, its sums of two products saturate unless the weights have 7 bits.
    options = {"per_channel": True, "reduce_range": not cpu_features() & {"avx_vnni", "avx512_vnni"}}
    with quietly():
        if is_transformer:
            quantization.quantize_dynamic(*files, op_types_to_quantize=["MatMul"], **options)
        else:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(*files, Batches(), activation_type=unsigned, **options)
    return ENGINES["ONNX Runtime"](result)


def _int8_on_openvino(subject: Subject, batches: Sequence[torch.Tensor], is_transformer: bool) -> Call:
    """By NNCF, its own quantizer."""
    model = imported_openvino().Core().read_model(subject.onnx_file)
    import nncf

    with quietly():
        narrow = nncf.quantize(
            model,
            nncf.Dataset([x.numpy() for x in batches]),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            subset_size=len(batches),
        )
    return on_openvino(narrow)


def _compared(
    name: str, model: Any, calls: Mapping[str, Call], trials: Sequence[torch.Tensor], turns: int
) -> Row:
    seconds = median_seconds({key: functools.partial(call, trials[0]) for key, call in calls.items()}, turns)
    expected = torch.cat([model(x) for x in trials])
    row: Row = {"Model": name, **{engine: time * 1e3 for engine, time in seconds.items()}}
    if peers := [time for engine, time in seconds.items() if engine != OURS]:
        row["Lead"] = min(peers) / seconds[OURS]
    for engine, call in calls.items():
        actual = torch.cat([torch.as_tensor(call(x)).clone() for x in trials])
        row[f"Error, {engine}"] = f"{(actual.float() - expected).norm() / expected.norm():.2%}"
    return row


def _with_mean(rows: Iterator[Row]) -> Iterator[Row]:
    done = []
    for row in rows:
        done.append(row)
        yield row
    if done and "Lead" in done[0]:
        mean = statistics.geometric_mean(row["Lead"] for row in done)
        yield dict.fromkeys(done[0], "") | {"Model": "Geometric mean", "Lead": mean}


def int8(settings: Settings) -> Iterator[Row]:
    def row(name: str) -> Row:
        model = loaded(name)
        samples = _samples(model, _CALIBRATION + _TRIALS)
        batches, trials = samples[:_CALIBRATION], samples[_CALIBRATION:]
        subject = Subject(model, batches[0])
        is_transformer = any(isinstance(layer, torch.nn.LayerNorm) for layer in model.modules())
        peers = {"ONNX Runtime": _int8_on_onnx_runtime, "OpenVINO": _int8_on_openvino}
        calls = {x: peers[x](subject, batches, is_transformer) for x in settings.peers if x in peers}
        calls[OURS] = torch_kiln.compile(torch_kiln.quantize(model, batches), (batches[0],))
        return _compared(name, model, calls, trials, settings.turns)

    return _with_mean(map(row, settings.among(_MODELS)))


def autocast(settings: Settings) -> Iterator[Row]:
    """Beside OpenVINO's default, which is bfloat16 on a CPU that has instructions for it."""

    def row(name: str) -> Row:
        model = loaded(name)
        trials = _samples(model, _TRIALS)
        subject = Subject(model, trials[0])
        calls = {"OpenVINO": on_openvino(subject.onnx_file)} if "OpenVINO" in settings.peers else {}
        in_bfloat16 = torch.autocast("cpu", torch.bfloat16)
        calls[OURS] = in_bfloat16(in_bfloat16(torch_kiln.compile)(model, (trials[0],)))
        return _compared(name, model, calls, trials, settings.turns)

    return _with_mean(map(row, settings.among(_MODELS)))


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
