"""The state that a guarded optimizer is pickled with, and its upgrade from version 0.1.0.

It uses the keys of the checkpoint format, so that a pickle names no internal class of the guard.
"""

from __future__ import annotations

from typing import Any

from ..core.adapter import OptimizerAdapter
from ..core.state import GuardState
from ..logs import format as log_format
from ..logs.recorder import HISTORY, Recorder
from .schema_v1 import decode_guard, decode_recording, encode_guard, encode_recording


def encode_pickled(guard: GuardState, recorder: Recorder) -> dict[str, Any]:
    return {
        "step": guard.step,
        "guard": encode_guard(guard),
        "params": guard.snapshots.tracked_params,
        "journal": encode_recording(recorder.recording(), HISTORY),
    }


def resume_pickled(
    state: dict[str, Any], guard: GuardState, adapter: OptimizerAdapter, recorder: Recorder
) -> None:
    guard.resume(decode_guard(state["guard"], guard.options, state["step"]))
    guard.bind_restored_params(state["params"], adapter)
    recording = decode_recording(state["journal"])
    for report in state.get("uncounted", ()):
        recording.stats.add(report)
    recorder.resume(recording)


def upgrade_attributes(old: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of an optimizer that version 0.1.0 pickled with all its internals."""
    guard, journal = vars(old["_guard"]), vars(old["_journal"])
    policy, tally = vars(guard["policy"]), vars(journal["tally"])
    history, sample, recent = (
        [log_format.encode(report) for report in reports]
        for reports in (journal["history"], tally["sample"], tally["recent"])
    )
    groups = {name: vars(totals) for name, totals in tally["groups"].items()}
    tally = {**tally, "sample": sample, "recent": recent, "groups": groups, "rate": tally["_rate"]}
    pickled = {
        "step": journal["steps"],
        "guard": {
            **{key: guard["_" + key] for key in ("until_snapshot", "wary", "rolled_back_by_hand")},
            "policy": {"counters": vars(policy["now"]), "norms": policy["_norms"]},
            "stepped": guard["stepped"],
            "snapshots": [vars(snapshot) for snapshot in guard["snapshots"]],
        },
        "params": guard["stepped"],
        "journal": {"steps": journal["steps"], "history": history, "tally": tally},
        "uncounted": tally["_batch"],
    }
    kept = {k: v for k, v in old.items() if k not in ("_guard", "_journal", "_backend", "_enlist")}
    # A torch wrapper did not keep the options as they were given.
    given = old.get("_given", vars(guard["options"]))
    return {**kept, "_given": given, "_default_groups": guard["group_hints"], "_pickled": pickled}
