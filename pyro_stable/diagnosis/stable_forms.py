"""Names the stable form of some well-known expressions that overflow or underflow."""

from __future__ import annotations

from collections.abc import Sequence

_LOG_OF_CDF = "For the logarithm of a normal CDF, use torch.special.log_ndtr."
_LOG_OF_PROBABILITY = "Work with logits: pass logits=, or use logsigmoid or log_softmax."
_LOG_OF_SUM = "For the logarithm of a sum of exponentials, use torch.logsumexp or logaddexp."
# The advice for a logarithm, by an operation that its input came from.
_BEFORE_LOG = {
    **dict.fromkeys(("erf", "erfc", "special_ndtr"), _LOG_OF_CDF),
    **dict.fromkeys(("sigmoid", "_softmax"), _LOG_OF_PROBABILITY),
    "exp": _LOG_OF_SUM,
    "prod": "Sum the logarithms instead of taking that of a product.",
}
_BY_OPERATION = {
    "exp": "If it is then summed or normalised, use torch.logsumexp or logits. For a scale or a "
    "rate, softplus overflows much later.",
    "sqrt": "If its input can be exactly 0, add a small constant inside it.",
}


def stable_form(operation: str, earlier: Sequence[str]) -> str:
    """Return a sentence of advice with a space before it, or nothing."""
    advice = _BY_OPERATION.get(operation)
    if operation in ("log", "log1p", "log2", "log10"):
        advice = next(filter(None, map(_BEFORE_LOG.get, earlier)), None)
    return f" {advice}" if advice else ""
