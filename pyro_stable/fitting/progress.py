"""The progress bar of ``fit``."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from .._text import loss_text, number
from ..report import StepReport

UPDATE_TEXT_EVERY = 10


def _is_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class Progress:
    """Collects the losses of a fit, and shows a bar in a terminal or a notebook, not in a file."""

    def __init__(self, max_steps: int, show: bool) -> None:
        self.losses: list[float] = []
        self.max_steps, self._skips = max_steps, 0
        self._bar: Any = None
        if show and (_is_notebook() or getattr(sys.stderr, "isatty", bool)()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Without ipywidgets, tqdm warns and draws text.
                from tqdm.auto import tqdm
            self._bar = tqdm(total=max_steps, desc="fit", unit="step", dynamic_ncols=True)

    def add(self, loss: float, report: StepReport | None = None) -> None:
        """Count a step. A Newton step has no report."""
        self.losses.append(loss)
        self._skips += report is not None and not report.applied
        if self._bar is None:
            return
        if report is None:
            self._bar.set_postfix_str(f"loss {loss_text(loss)}, Newton steps", refresh=False)
        elif len(self.losses) % UPDATE_TEXT_EVERY == 1 or not report.applied:
            norms = f"raw {number(report.raw_norm)}, effective {number(report.effective_norm)}"
            text = f"loss {loss_text(loss)}, {norms}, skips {self._skips}"
            self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()

    def start_again(self) -> None:
        self.losses = []
        if self._bar is not None:
            self._bar.reset()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n  # A notebook colours a bar that ends early as an error.
            if hasattr(self._bar, "container"):
                self._bar.container.children[1].max = max(1, self._bar.n)
            self._bar.close()
