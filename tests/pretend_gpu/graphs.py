"""CUDA graphs. A replay runs no Python: shapes, numbers and addresses are those of the capture."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from padless.kernels import opaque_op
from tests.pretend_gpu.card import tensors_in


class Graph:
    def __init__(self, card):
        self.card, self.calls, self.workspace = card, [], card.cublas_workspace

    def __del__(self):
        self.card.cublas_workspace += 1  # as in torch 2.13, which frees the one of the capture's stream

    def replay(self):
        if self.workspace != self.card.cublas_workspace:
            raise RuntimeError("CUDA error: an illegal memory access in a freed cuBLAS workspace")
        self.card.calls["replay"] += 1
        with torch._C.DisableTorchFunction():
            for operator, args, kwargs, outputs in self.calls:
                for recorded, new in zip(outputs, tensors_in(operator(*args, **kwargs))):
                    if recorded.data_ptr() != new.data_ptr():
                        recorded.copy_(new)


class Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "padless":  # a graph records the kernels inside a custom operator
            with self:
                return opaque_op._call._init_fn(*args)
        result = operator(*args, **kwargs or {})
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args)}
        outputs = tensors_in(result)
        views = all(output.untyped_storage().data_ptr() in given for output in outputs)
        if operator._schema.is_mutable or not views:  # a view launches no kernel
            self.graph.calls.append((operator, args, kwargs or {}, outputs))
        return result


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    graph.card.calls["capture"] += 1
    graph.card.syncs_forbidden = True
    try:
        with Recorder(graph):
            yield
    finally:
        graph.card.syncs_forbidden = False
    # A real capture computes nothing, so its result is of no use before a replay.
    for output in graph.calls[-1][-1]:
        if output.is_floating_point():
            output.fill_(torch.nan)
