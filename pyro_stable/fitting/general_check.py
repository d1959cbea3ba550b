"""Checks any guide and loss, by what their gradient and their value can show.

With few parameters, a Newton step in those parameters shows how far the optimum is. With many, a
trial step can show that the loss would still fall, but nothing can show that it would not.
"""

from __future__ import annotations

import math
from collections import Counter
from functools import reduce
from itertools import count

import torch
from torch import Tensor

from .._text import dotted, loss_text, number, quote_names
from .hessian import NewtonStep, measure_until_settled
from .raw_loss import Evaluation, RawLoss, holding
from .results import CheckResult
from .verdict import judge_step

MAX_ENTRIES_FOR_NEWTON = 48
PASSES_FOR_NEWTON, PASSES_FOR_TRIAL = 256, 32
ROUNDS = 5
TRIAL_SIZES = (1.0, 0.1, 0.01, 1e-3, 1e-4)  # The most that a trial step moves an entry.
# A trial step must gain this much, and this share of the loss.
MIN_GAIN, MIN_GAIN_SHARE = 0.5, 1e-3


def check_any(loss: RawLoss, unit: float | None) -> CheckResult:
    """``unit`` is what one nat is in the loss, or ``None`` if the loss is no ELBO."""
    batches, rows = len(loss.calls), [loss.of_all(0), loss.of_all(1)]
    is_small = sum(param.numel() for param in loss.params.values()) <= MAX_ENTRIES_FOR_NEWTON
    use_newton = (
        is_small and unit is not None and not any(p.is_complex() for p in loss.params.values())
    )
    is_random = not rows[0][0].loss == rows[1][0].loss != 0
    draws = max(8, PASSES_FOR_NEWTON // batches) if use_newton else PASSES_FOR_TRIAL // batches
    rows += [loss.of_all(seed) for seed in range(2, draws if is_random else 0)]
    failures = Counter(batch for _, failed in rows for batch in failed)
    if not (found := [row for row, _ in rows if not math.isnan(row.loss)]):
        return CheckResult("unknown", ["The loss or its gradient was not finite on any draw."])
    if not any(row.grads for row in found):
        return CheckResult("unknown", ["No parameter gets a gradient, so nothing is being fitted."])
    result = _newton(loss, found, is_random, unit) if use_newton and unit else None
    if result is None or result.status == "unknown":
        trial = _trial_step(loss, found, is_random, unit or 1.0)
        result = trial if result is None or trial.status == "not_converged" else result
    if not failures:
        return result
    share = failures.total() / (len(rows) * batches)
    always = [batch for batch, times in failures.items() if times == len(rows)]
    reason = f"{share:.1%} of the passes failed, and were left out."
    reason += f" Batch {always[0]} failed every time." if always else ""
    status = (
        "unknown" if result.status == "converged" and (always or share > 0.2) else result.status
    )
    return CheckResult(status, [*result.reasons, reason], result.distance)


def _newton(
    loss: RawLoss, found: list[Evaluation], is_random: bool, unit: float
) -> CheckResult | None:
    params = {name: param for name, param in loss.params.items() if param.requires_grad}
    sizes = [param.numel() for param in params.values()]

    def flat(tensors: dict[str, Tensor]) -> Tensor:
        parts = (tensors.get(name, torch.zeros_like(param)) for name, param in params.items())
        return torch.cat([part.detach().cpu().double().reshape(-1) for part in parts])

    grads, start, seeds = (
        torch.stack([flat(row.grads) for row in found]),
        flat(params),
        count(10**6),
    )
    used = (grads != 0).any(0)  # An entry such as the upper half of a Cholesky factor is not.
    if not used.any():
        return None

    def gradient_at(offset: Tensor, seed: int) -> Tensor:
        point = start.masked_scatter(used, start[used] + offset)
        parts = zip(params.items(), point.split(sizes), strict=True)
        with holding(params, {name: part.view(param.shape) for (name, param), part in parts}):
            row = loss.of_batch(seed, seed)
        return flat(row.grads)[used] / unit * (math.nan if math.isnan(row.loss) else 1)

    def differences(offsets: Tensor) -> Tensor:
        pairs = zip(offsets, seeds, strict=False)
        return torch.stack([gradient_at(x, seed) - gradient_at(-x, seed) for x, seed in pairs])

    size, generator = int(used.sum()), torch.Generator("cpu").manual_seed(0)
    rows = max(64, 4 * size) if is_random or len(loss.calls) > 1 else size
    root = torch.full_like(start[used], 0.1).diag()
    curvature = measure_until_settled(differences, root, rows, generator, ROUNDS)
    if not curvature.is_settled and is_random:  # The noise could fake a saddle, or a long step.
        return CheckResult("unknown", ["The loss is too noisy to measure its curvature."])
    step = NewtonStep.of(grads[:, used] / unit, curvature)
    entries = torch.zeros_like(start).masked_scatter(used, step.distance).split(sizes)
    distance = {dotted(n): float(x.max()) for n, x in zip(params, entries, strict=True) if len(x)}
    return CheckResult(*judge_step(step, curvature, distance), distance)


def _trial_step(
    loss: RawLoss, found: list[Evaluation], is_random: bool, unit: float
) -> CheckResult:
    """Step against the mean gradient, as Adam would, and compare the loss on the same draws."""
    directions, pulls = {}, {}
    for name in dict.fromkeys(name for row in found for name in row.grads):
        grads = [row.grads[name] for row in found if name in row.grads]
        total, spread = reduce(torch.add, grads), reduce(torch.add, map(torch.abs, grads))
        directions[name] = torch.where(spread > 0, total / spread, 0)
        pulls[name] = float((directions[name] * total).abs().sum())

    def gains(size: float, seeds: range, base: Tensor) -> Tensor:
        moved = {name: loss.params[name].detach() - size * x for name, x in directions.items()}
        with holding(loss.params, moved):
            after = loss.paired_losses(seeds)
        return (base - after.nan_to_num(math.inf))[base.isfinite()]

    # The size is chosen on some draws and judged on others, so that luck cannot pass for a gain.
    batches = len(loss.calls)
    passes = batches * math.ceil(PASSES_FOR_TRIAL / batches) if is_random else batches
    choosing, judging = range(10**6, 10**6 + min(passes, 16)), range(passes, 2 * passes)
    base = loss.paired_losses(choosing)
    size = max(
        TRIAL_SIZES,
        key=lambda size: float(gains(size, choosing, base).mean().nan_to_num(-math.inf)),
    )
    found_gains = gains(size, judging, base := loss.paired_losses(judging))
    gain, level = float(found_gains.mean()), float(base.nanmean())
    error = float(found_gains.std()) / math.sqrt(len(found_gains)) if is_random else 0.0
    if gain - 3 * error > max(MIN_GAIN * unit, MIN_GAIN_SHARE * abs(level)):
        names = quote_names([dotted(name) for name in sorted(pulls, key=lambda n: -pulls[n])])
        reason = (
            f"One step against the gradient lowers the loss, {loss_text(level)}, by "
            f"{number(gain)}. It pulls hardest on {names}."
        )
        return CheckResult("not_converged", [reason])
    reason = (
        "A step against the gradient does not clearly lower the loss. For this guide and loss, "
        "that cannot rule out a slow drift."
    )
    return CheckResult("unknown", [reason])
