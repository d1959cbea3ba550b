"""Estimates the curvature of a loss from differences of its gradient.

The estimate is kept as a ``root``: a matrix R for which R Rᵀ is the inverse Hessian, and so roughly
the posterior's covariance. Each round measures the Hessian along the columns of the last R. In
those units it is near the identity, so float32 is enough however badly the model is scaled.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

STEP = 0.1  # The size of a difference, in posterior sds.
MIN_EIGENVALUE = 0.01  # So along a flat direction, the root grows tenfold in a round.
SETTLED = 3.0  # An estimate has settled once a round changes no curvature by this factor.

# Takes offsets as rows. Returns the gradient at plus each offset, less that at minus it.
Differences = Callable[[Tensor], Tensor]


class Curvature(NamedTuple):
    """The result of one round.

    Attributes:
        eigenvalues: Those of the Hessian in units of the last root, in ascending order. Each
            belongs to a column of the new ``root``.
    """

    root: Tensor
    eigenvalues: Tensor

    @property
    def is_settled(self) -> bool:
        """Whether the Hessian is positive definite, and ``root`` can be trusted."""
        return bool(((self.eigenvalues > 1 / SETTLED) & (self.eigenvalues < SETTLED)).all())

    @property
    def is_saddle(self) -> bool:
        return bool(self.eigenvalues[0] < -1 / SETTLED)

    @property
    def sds(self) -> Tensor:
        return self.root.norm(dim=1)


def even_noise(rows: int, size: int, generator: torch.Generator) -> Tensor:
    """Draw normal rows whose second moments are exactly the identity. ``rows >= size``."""
    noise = torch.randn(rows, size, generator=generator, dtype=torch.float64, device="cpu")
    basis, upper = torch.linalg.qr(noise)
    return basis * upper.diag().sign() * math.sqrt(rows)


def slopes(inputs: Tensor, outputs: Tensor) -> Tensor | None:
    """Fit ``outputs = inputs @ slopes`` on the finite rows, if there are enough of them."""
    finite = outputs.isfinite().all(1)
    if finite.sum() < inputs.size(1):
        return None
    return torch.linalg.lstsq(inputs[finite], outputs[finite]).solution


def measure(
    differences: Differences, root: Tensor, rows: int, generator: torch.Generator
) -> Curvature:
    """Take one round. A negative curvature counts by its size, so that steps still go downhill."""
    directions = even_noise(rows, len(root), generator)
    hessian = slopes(directions, differences(STEP * directions @ root.T) @ root / (2 * STEP))
    if hessian is None:  # The differences reached values at which the model fails.
        return Curvature(root / 10, root.new_full((len(root),), math.inf))
    values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
    floor = max(MIN_EIGENVALUE, 1e-8 * float(values.abs().max()))  # Below that, it is rounding.
    return Curvature(root @ vectors / values.abs().clamp(min=floor).sqrt(), values)


def measure_until_settled(
    differences: Differences, root: Tensor, rows: int, generator: torch.Generator, rounds: int
) -> Curvature:
    for _ in range(rounds):
        found = measure(differences, root, rows, generator)
        if found.is_settled:
            break
        root = found.root
    return found


class NewtonStep(NamedTuple):
    """How far a Newton step would go, in posterior sds.

    Attributes:
        distance, error: For each entry, its move and the standard error of that.
        length: The move of all together, which is larger if it crosses a narrow ridge.
    """

    distance: Tensor
    error: Tensor
    length: float

    @classmethod
    def of(cls, grads: Tensor, curvature: Curvature) -> NewtonStep:
        """``grads`` are independent estimates of the gradient, as rows."""
        whitened = grads @ curvature.root
        steps = whitened @ curvature.root.T / curvature.sds
        if len(grads) == 1:
            return cls(steps[0].abs(), torch.zeros_like(steps[0]), float(whitened.norm()))
        noise = float(whitened.var(0).sum()) / len(grads)
        length = math.sqrt(max(0.0, float(whitened.mean(0).square().sum()) - 2 * noise))
        return cls(steps.mean(0).abs(), steps.std(0) / math.sqrt(len(grads)), length)
