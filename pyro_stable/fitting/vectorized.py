"""Runs a captured graph on many inputs at once, with ``torch.vmap``, and in float64.

Differences of gradients are then accurate however badly the model is scaled.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, fx

from .._compat import graph_names
from ..compiled.graph import Graph
from ..compiled.simplify import check_assumption

_aten = torch.ops.aten


class VectorizedGraph:
    """A graph as a function of one vector of all parameters, and of the graph's own inputs."""

    def __init__(self, graph: Graph, params: list[Tensor]) -> None:
        self._code = _in_float64(graph.module).forward
        self._params = params
        self._leaves = graph.leaves
        self._outside = {tensor: _widen(tensor) for tensor in graph.outside}
        self.function: Any = self._one_row
        self.validations: set[int] = set()  # The assumptions that fail where the model does.

    def _one_row(self, point: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        parts = point.split([param.numel() for param in self._params])
        values = {param: x.view(param.shape) for param, x in zip(self._params, parts, strict=True)}
        outside = [values.get(tensor, wide) for tensor, wide in self._outside.items()]
        holds, result, *outputs = self._code(*inputs, *outside)
        grads = dict(zip(self._leaves, outputs, strict=True))
        flat = [(grads[p] if p in grads else 0 * x).reshape(-1).cpu() for p, x in values.items()]
        return torch.cat([result, *flat]), holds.cpu()

    def __call__(self, own: list[Tensor], shared: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return for each row its result with its gradient, and which of the assumptions held."""
        inputs = [own[0].to(self._params[0].device), *own[1:], *shared]
        dims = (0,) * len(own) + (None,) * len(shared)
        with torch.no_grad(), graph_names.without_autocast(), graph_names.without_vmap_warnings():
            return torch.vmap(self.function, dims, randomness="different")(*map(_widen, inputs))


def _widen(value: Any) -> Any:
    """Turn a floating-point tensor or dtype into float64, and leave anything else."""
    if isinstance(value, Tensor):
        return value.detach().double() if value.is_floating_point() else value
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _in_float64(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy whose first output says which assumptions hold, since one row may fail."""
    graph = copy.deepcopy(module.graph)
    holder = torch.nn.Module()
    flags = []
    for node in list(graph.nodes):
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _widen)
        if node.op == "get_attr":
            setattr(holder, node.target, _widen(getattr(module, node.target)))
        elif node.target is check_assumption:
            node.target, node.args = _aten.view.default, (node.args[0], [])
            flags.append(node)
        elif node.target is _aten.copy_.default and _is_new(node.args[0]):
            node.target, node.args = _aten.clone.default, node.args[1:2]  # It is the given noise.
        elif node.op == "output":
            with graph.inserting_before(node):
                always = graph.call_function(torch.ones, ((),), {"dtype": torch.bool})
                holds = graph.call_function(torch.stack, (flags or [always],))
            node.args = ([holds, *node.args[0]],)
        if hasattr(node.target, "tags"):
            plain = graph_names.PLAIN_REDUCTIONS.get(node.target, node.target)
            node.target = graph_names.kernel_of(plain)
    return fx.GraphModule(holder, graph)


def _is_new(node: fx.Node) -> bool:
    return node.target is graph_names.kernel_of(_aten.empty.memory_format) and len(node.users) == 1
