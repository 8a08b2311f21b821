"""Quantises a model to int8 with torchao's PT2E flow, in the places that suit our kernels."""

import copy
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as annotations
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

aten = torch.ops.aten
_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}
_TRANSPOSED = {aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d}

def _op(node): return getattr(node.target, "overloadpacket", None)

class _Quantizer(annotations.Quantizer):
    def __init__(self, per_token, observer, most):
        self.per_token, self.observer, self.most = per_token, observer, most
    def annotate(self, model):
        act = annotations.QuantizationSpec(torch.uint8, self.observer, 0, 255, torch.per_tensor_affine)
        def note(node): return node.meta.setdefault("quantization_annotation", annotations.QuantizationAnnotation(_annotated=True))
        for node in model.graph.nodes:
            if _op(node) in (*_CONVOLUTIONS, aten.linear) and node.args[1].op == "get_attr":
                w = annotations.QuantizationSpec(torch.int8, pt2e.PerChannelMinMaxObserver.with_args(eps=2**-24), -self.most, self.most, torch.per_channel_symmetric, ch_axis=0)
                note(node).input_qspec_map[node.args[1]] = w
                if _op(node) is not aten.linear:
                    note(node.args[0]).output_qspec = act
                elif self.per_token:
                    node.meta["kiln_per_token"] = True
                else:
                    note(node).input_qspec_map[node.args[0]] = act
        return model
    def validate(self, model): pass

@torch.no_grad()
def quantize(model, batches, per_token=True, observer=pt2e.HistogramObserver, most=127):
    graph = torch.export.export(copy.deepcopy(model), (batches[0],)).module()
    graph.graph.eliminate_dead_code()
    observed = prepare_pt2e(graph, _Quantizer(per_token, observer.with_args(eps=2**-24), most))
    for x in batches: observed(x)
    result = convert_pt2e(observed)
    q = torch.ops.quantized_decomposed
    done = {}
    for node in list(result.graph.nodes):
        if node.meta.get("kiln_per_token"):
            x = node.args[0]
            if x not in done:
                with result.graph.inserting_before(node):
                    call = result.graph.call_function
                    p = call(q.choose_qparams_per_token_asymmetric.default, (x, torch.int8))
                    grid = (call(operator.getitem, (p, 0)), call(operator.getitem, (p, 1)), -128, 127, torch.int8)
                    done[x] = call(q.dequantize_per_token.default, (call(q.quantize_per_token.default, (x, *grid)), *grid, torch.float32))
            node.update_arg(0, done[x])
    result.recompile()
    return result
