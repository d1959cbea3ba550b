"""``Recovery(relapse=True)``: compares the current state with the best one, and goes back to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from .._text import loss_text
from ..checkpoint.pending import RunParts
from ..core import relapse
from ..core.recovery import MIN_LR_SCALE
from ..core.step import ModelState, describe_rollback, return_to_best
from ..forward.rng import RandomState, random_state, set_random_state
from ..forward.trial import ModelCall, trial_pass, uncompiled
from ..report import total_loss

DRAWS = 3  # The best state must win on this many draws of the noise.


def recover_from_relapse(
    run: RunParts,
    loss: Callable[..., object],
    call: ModelCall,
    model_state: ModelState,
    stepped_elsewhere: Collection[str],
) -> str:
    """Before a step, go back if the loss has relapsed. Returns what to report, if it did."""
    guard, state = run.guard, run.guard.relapse
    if not relapse.should_compare(state) or guard.policy.lr_limit <= MIN_LR_SCALE:
        return ""
    run.tracker.buffers.note_edits()
    guard.snapshots.keep_all_edits(stepped_elsewhere, run.adapter)
    streams, scores = random_state(), []
    try:
        for _ in range(DRAWS):
            current, _ = _score(run, loss, call)
            with guard.snapshots.holding_best_values():
                best, next_noise = _score(run, loss, call)
            scores.append((current, best))
            if not relapse.best_wins(state, current, best):
                break
            set_random_state(next_noise)
    finally:
        set_random_state(streams)  # Without a relapse, the run is the same as without this option.
    if not relapse.best_wins(state, *scores[-1]):
        guard.record_no_relapse(best_score=scores[-1][1])
        return ""
    if not (state.lost_once or relapse.is_severe(state)):  # The next batch must agree.
        guard.record_lost_comparison()
        return ""
    snapshot = return_to_best(guard, run.adapter, model_state)
    worse, better = map(loss_text, scores[0])
    return f"the loss relapsed to {worse} from {better}; {describe_rollback(snapshot)}"


def _score(
    run: RunParts, loss: Callable[..., object], call: ModelCall
) -> tuple[float, RandomState]:
    """Return the loss, or inf if it fails, and the random state after it. It changes nothing."""
    with trial_pass(run.tracker, run.guard.options, uncompiled(loss), call) as forward:
        if forward.fatal_error is not None:
            raise forward.fatal_error
        score = total_loss(forward.loss)
        return score if math.isfinite(score) else math.inf, random_state()
