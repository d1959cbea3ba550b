"""Turns a Newton step into a status, with its reason."""

from __future__ import annotations

from collections.abc import Mapping

from .._text import number, quote_names
from .hessian import Curvature, NewtonStep

MAX_DISTANCE = 0.25  # In posterior sds.
MAX_DISTANCE_WITH_ERROR = 0.5  # "Converged" needs the distance and twice its error to be below it.
MAX_LENGTH = 1.0


def judge_step(
    step: NewtonStep, curvature: Curvature, distance: Mapping[str, float]
) -> tuple[str, list[str]]:
    """``distance`` is the largest of ``step.distance`` for each site or parameter."""
    ranked = sorted(distance, key=lambda name: -distance[name])
    furthest = f"{quote_names(ranked[:1])} by {number(distance[ranked[0]])} posterior sds"
    if (step.distance - 3 * step.error).max() > MAX_DISTANCE:
        rough = [] if curvature.is_settled else ["The curvature is uncertain, so that is rough."]
        return "not_converged", [f"A Newton step would still move {furthest}.", *rough]
    if step.length > MAX_LENGTH:
        gain = number(step.length**2 / 2)
        return "not_converged", [f"A Newton step would still lower the loss by about {gain}."]
    if curvature.is_saddle and not step.error.any():  # Noisy draws can fake a saddle.
        return "not_converged", ["The loss curves downward here, so this is no minimum."]
    if not curvature.is_settled:
        return "unknown", ["In some direction the loss is flat, or too noisy to judge."]
    too_far = (step.distance - step.error).max() > MAX_DISTANCE
    if too_far or (step.distance + 2 * step.error).max() > MAX_DISTANCE_WITH_ERROR:
        error = number(float(step.error.max()))
        return "unknown", [f"A Newton step would move {furthest}, give or take {error}."]
    return "converged", [f"The most that a Newton step would move is {furthest}."]
