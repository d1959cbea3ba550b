"""Tells numerical errors from bugs. Only what is listed here is ever skipped.

Searching messages for "nan" would miss elided tensors and match a site named ``financial``.
"""

from __future__ import annotations

import re

import torch

from .._text import shorten

_VALUE_ERROR = re.compile(
    r"Expected parameter \S+ .* to satisfy the constraint"
    r"|Expected value argument .* to be within the support"
)
_RUNTIME_ERROR = re.compile(
    r"Expected p_in >= 0 && p_in <= 1"
    r"|bernoulli_ expects p to be in \[0, 1\]"
    r"|probability tensor contains either `inf`, `nan` or element < 0"
    r"|invalid multinomial distribution \((encountering|sum of) probabilit"
    r"|invalid Poisson rate"
    r"|normal expects (all elements of )?std >= 0"
    r"|all elements of (input|target) should be between 0 and 1"
    r"|Function '\w+' returned nan values in its"
    # What a LinAlgError says; TorchScript turns it into a plain RuntimeError.
    r"|[\w.]+: (\(Batch element \d+\): )?The (factorization could not be completed"
    r"|algorithm failed to converge|solver failed because|diagonal element \d+ is zero)"
)
_WARNING = re.compile(r"Encountered (NaN|[+-]inf)")  # Pyro's, raised under -W error
_PATTERNS: dict[type, re.Pattern[str]] = {
    ValueError: _VALUE_ERROR,
    RuntimeError: _RUNTIME_ERROR,
    UserWarning: _WARNING,
}
_SITE = re.compile(r"Error while computing \w+ at site '(.*)':$", re.MULTILINE)


def describe_numerical_error(error: BaseException) -> str | None:
    """Return one line on a numerical error, with its site if known; ``None`` for any other."""
    site, root = None, error
    for _ in range(100):  # Pyro re-raises with `from`, once for each trace on the stack
        if not isinstance(root, (ValueError, RuntimeError, UserWarning)):
            return None
        site = site or _SITE.match(str(root))
        if root.__cause__ is None:
            break
        root = root.__cause__
    lines = str(root).strip().splitlines() or [""]
    line = lines[0]
    if "TorchScript" in line:
        line = re.sub(r"^(builtins\.)?RuntimeError: ", "", lines[-1])
    pattern = _PATTERNS.get(type(root))
    if not (isinstance(root, torch.linalg.LinAlgError) or (pattern and pattern.match(line))):
        return None
    line = re.sub(
        r" \((Tensor|Parameter) of shape \([\d, ]*\)\)|, but found invalid values:$", "", line
    )
    where = f" at site '{shorten(site[1], 60)}'" if site else ""
    return f"{type(root).__name__}{where}: {shorten(line, 240)}"
