"""Helpers that keep gradients from exploding through a recurrence. They need only torch."""

from .lag import gradient_by_lag
from .state import CarriedState, bound_gradient, detach, detach_every
from .truncation import truncate

__all__ = [
    "CarriedState",
    "bound_gradient",
    "detach",
    "detach_every",
    "gradient_by_lag",
    "truncate",
]
