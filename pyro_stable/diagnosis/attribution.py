"""Computes how much of each group's gradient comes from each site."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from pyro.poutine import Trace
from torch import Tensor

from ..core.norms import overflow_safe_norm


def folded(names: Iterable[str]) -> dict[str, str]:
    """Give numbered sites one label, such as ``obs_x_*``. A lone ``layer1`` keeps its name."""
    patterns = {name: re.sub(r"\d+", "*", name) for name in names}
    members = Counter(patterns.values())
    return {name: pattern if members[pattern] > 1 else name for name, pattern in patterns.items()}


def gradient_by_site(
    model_trace: Trace,
    guide_trace: Trace,
    params: Mapping[str, Tensor],
    group_of: Callable[[str], str],
) -> dict[str, dict[str, float]]:
    """Return ``{group: {site: norm}}`` for each site's ``log q - log p`` in one joint sample."""
    terms: list[tuple[str, Tensor]] = []
    for trace, sign in ((model_trace, -1), (guide_trace, 1)):
        trace.compute_log_prob()
        sites: Any = trace.nodes
        terms += [(n, sign * s["log_prob_sum"]) for n, s in sites.items() if s["type"] == "sample"]
    labels = folded(name for name, _ in terms)
    by_label: dict[str, list[Tensor]] = {}
    for name, term in terms:
        if term.requires_grad:
            by_label.setdefault(labels[name], []).append(term)
    trainable = {name: param for name, param in params.items() if param.requires_grad}
    result: dict[str, dict[str, float]] = {group_of(name): {} for name in trainable}
    for label, parts in by_label.items() if trainable else ():
        grads = torch.autograd.grad(
            parts, list(trainable.values()), retain_graph=True, allow_unused=True
        )
        for name, grad in zip(trainable, grads, strict=True):
            if grad is not None and (norm := overflow_safe_norm(grad)) != 0:
                norms = result[group_of(name)]
                norms[label] = math.hypot(norms.get(label, 0.0), norm)
    return result
