"""The transaction: measure, judge, commit or abort, recover, report."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import warn
from ..report import Loss, StepReport, total_loss
from ..text import some
from . import messages
from .backend import Backend, Rule
from .gradients import Gradients
from .groups import group_of, idle_patterns
from .journal import Journal
from .options import Options
from .policy import OVERFLOW, Policy, Verdict, unusable
from .snapshots import Snapshot
from .update import Aborted, Update


class Surroundings:
    """State beyond parameters and optimizer. A guarded optimizer alone sees none."""

    def undo_forward(self) -> None:
        """Take back what the forward pass of a skipped step did."""

    def copy_buffers(self) -> dict[str, Tensor]:
        return {}

    def restore(self, snapshot: Snapshot) -> None:
        """Take the rest of a snapshot back into use."""

    def blame(self) -> str:
        """Where a fault came from, to go before its description."""
        return ""


class Guard:
    def __init__(
        self,
        options: Options,
        backend: Backend,
        journals: list[Journal],
        surroundings: Surroundings | None = None,
    ) -> None:
        self.options, self.backend, self.journals = options, backend, journals
        self.surroundings = surroundings or Surroundings()
        self.policy = Policy(options)
        self.stepped: dict[str, Tensor] = {}  # every parameter that this guard has updated
        self.inherited: set[str] = set()  # names that a loaded checkpoint had already stepped
        self.snapshots: list[Snapshot] = []  # older first
        self.group_hints: dict[str, str] = {}
        self._until_snapshot = 0
        self._wary = False  # an update has overflowed without warning: always keep its state
        self._rolled_back_by_hand = False
        self._warned: set[str] = set()
        self._gradients = Gradients({}, self.group_of)
        self._novel: dict[str, Tensor] = {}
        self._update: Update | None = None
        self._verdict = Verdict(False)
        self._bad_loss = False

    def group_of(self, name: str) -> str:
        return self.group_hints.get(name) or group_of(name, self.options.groups)

    @torch.no_grad()
    def step(
        self,
        named: Mapping[str, Tensor],
        *,
        loss: Loss | None = None,
        error: str | None = None,
        scaled: bool = False,
        reevaluates: bool = False,
    ) -> StepReport:
        """Judge the gradients of ``named`` and apply them or not.

        ``error`` describes a failed forward pass. ``scaled`` says that a loss scaler will deal
        with an overflow. ``reevaluates`` says that the update may call ``recheck``.
        """
        gradients, policy = self._arrange(named), self.policy
        self._bad_loss = loss is not None and not math.isfinite(total_loss(loss))
        if error is not None:
            gradients.unmeasured()
            return self._skip(unusable("error", error), loss)
        rules = self.backend.rules(gradients.names, gradients.params)
        verdict = self._judge(rules, scaled)
        if not verdict.apply:
            return self._skip(verdict, loss)

        self._prepare_snapshots(verdict)
        update = self._update = Update(gradients, self.backend, rules)
        lr_scale = policy.now.lr_scale
        try:
            update.clip(self._max_norm(verdict))
            update.run(
                self._wary or reevaluates or bool(self._novel), lr_scale, bool(self.snapshots)
            )
            effective, clamped, param_norms = update.finish()
        except Aborted as abort:
            if update.copied:
                update.undo()
            self._wary = self._wary or update.states is None
            return self._skip(abort.verdict, loss, damaged=not update.copied)
        except BaseException:
            if update.states is not None:
                update.undo()
            raise
        finally:
            self._update = None
        verdict = self._verdict if self._verdict.reason else verdict  # of a further pass
        policy.applied(verdict, gradients.norm, bool(self._novel))
        self._until_snapshot -= 1
        self._novel = {}
        groups = gradients.by_group(effective, clamped, param_norms)
        return self._publish(verdict, loss, math.hypot(*effective), groups, False, lr_scale)

    @torch.no_grad()
    def recheck(self, loss: float | None, scaled: bool) -> None:
        """Judge the gradient of a further pass, made from inside the update."""
        assert self._update is not None
        self._bad_loss = loss is not None and not math.isfinite(loss)
        verdict = self._judge(self._update.rules, scaled)
        if not verdict.apply:
            raise Aborted(verdict)
        self._update.clip(self._max_norm(verdict))

    def parameters_moved(self) -> bool:
        """From inside the update: whether it has changed a parameter yet."""
        gradients = self._gradients
        pairs = zip(gradients.params, gradients.before, strict=True)
        return not all(torch.equal(param, old) for param, old in pairs)

    def _arrange(self, named: Mapping[str, Tensor]) -> Gradients:
        if not self._gradients.fits(named):
            self._gradients = Gradients(named, self.group_of)
            self._novel = {n: p for n, p in named.items() if self.stepped.get(n) is not p}
        return self._gradients

    def _judge(self, rules: list[Rule], scaled: bool) -> Verdict:
        gradients = self._gradients
        gradients.measure()
        if scaled and not math.isfinite(gradients.norm):
            return OVERFLOW
        verdict = self.policy.judge(
            gradients.norm,
            gradients.group_norms() if self.options.skip_above is not None else {},
            bad_loss=self._bad_loss,
            clamped=gradients.norm == math.inf and gradients.infinities_are_clamped(rules),
            novel=bool(self._novel),
        )
        if verdict.reason:
            loss_alone = self._bad_loss and math.isfinite(gradients.norm) and not verdict.bound
            where = "" if loss_alone and verdict.reason == "nonfinite" else gradients.culprits()
            verdict = verdict._replace(evidence=verdict.evidence + where)
        self._verdict = verdict
        return verdict

    def _max_norm(self, verdict: Verdict) -> float | None:
        limit = self.options.clip_global_norm
        return limit if verdict.bound is None else min(verdict.bound, limit or math.inf)

    def _prepare_snapshots(self, verdict: Verdict) -> None:
        """Parameters that have just given a sound gradient are known to be healthy."""
        recovery = self.options.recovery
        if self._novel:
            self.stepped.update(self._novel)
            for snapshot in self.snapshots:
                snapshot.include(self._novel, self.backend)
        if recovery is None or (self._until_snapshot > 0 and self.snapshots):
            return
        sound = verdict.bound is None and self._gradients.norm < math.inf
        if sound or not self.snapshots:
            del self.snapshots[:-1]  # first, so that there are never three
            snapshot = Snapshot(self.journals[0].steps, buffers=self.surroundings.copy_buffers())
            snapshot.include(self.stepped, self.backend)
            self.snapshots.append(snapshot)
            self._until_snapshot = recovery.snapshot_every

    def _restore(self) -> int:
        snapshot = self.snapshots[-1]
        snapshot.restore(self.stepped, self.backend)
        self.surroundings.restore(snapshot)
        return snapshot.step

    def _roll_back(self) -> int:
        """To the newer snapshot; the second time in a streak, to the older."""
        assert self.options.recovery is not None
        if self.policy.now.rollbacks:
            del self.snapshots[1:]
        self.policy.rolled_back()
        self._until_snapshot = self.options.recovery.snapshot_every
        return self._restore()

    @torch.no_grad()
    def rollback(self) -> None:
        if self.options.recovery is None:
            raise RuntimeError("rollback() needs snapshots, and recovery=None keeps none")
        if not self.snapshots:
            raise RuntimeError("there is no snapshot to roll back to: no step has been applied yet")
        self._rolled_back_by_hand = True
        self._roll_back()

    def _skip(self, verdict: Verdict, loss: Loss | None, damaged: bool = False) -> StepReport:
        """``damaged`` says that only a snapshot can take the step back."""
        policy, gradients = self.policy, self._gradients
        self.surroundings.undo_forward()
        policy.skipped(verdict)
        kind = "overflow" if verdict is OVERFLOW else str(verdict.reason)
        hopeless = verdict.unusable and policy.hopeless()
        rolled_back = False
        if self.snapshots and verdict.unusable and (hopeless or damaged or policy.rollback_due()):
            step = self._restore() if hopeless else self._roll_back()
            rolled_back = True
            verdict = verdict._replace(evidence=f"{verdict.evidence}; back to before step {step}")
        param_norms = gradients.meter.finish([p.data for p in gradients.params])[0]
        groups = gradients.by_group(None, None, param_norms)
        report = self._publish(verdict, loss, 0.0, groups, rolled_back, policy.now.lr_scale)
        if hopeless:
            reports, now = list(self.journals[0].history), policy.now
            error = messages.divergence(
                reports, now.skips, self.options, now.ever_applied, rolled_back
            )
            policy.gave_up()
            raise error
        if kind not in self._warned:
            self._warned.add(kind)
            warn(messages.first_skip(report, under_svi=type(self.surroundings) is not Surroundings))
        return report

    def _publish(
        self,
        verdict: Verdict,
        loss: Loss | None,
        effective_norm: float,
        groups: Mapping[str, Any],
        rolled_back: bool,
        lr_scale: float,
    ) -> StepReport:
        report = StepReport(
            self.journals[0].steps,
            loss,
            verdict.apply,
            verdict.reason,
            self._gradients.norm,
            effective_norm,
            groups,
            rolled_back or self._rolled_back_by_hand,
            lr_scale,
            self.surroundings.blame() + verdict.evidence if verdict.reason else "",
        )
        self._rolled_back_by_hand = False
        for journal in self.journals:
            journal.record(report)
        if "names" not in self._warned and groups and verdict.reason != "error":
            self._warned.add("names")
            self._warn_of_idle_names()
        return report

    def _warn_of_idle_names(self) -> None:
        gradients, limits = self._gradients, self.options.skip_above
        if idle := idle_patterns(self.options.groups, gradients.names):
            warn(f"groups: {some(idle)} matches none of the parameters {some(gradients.names)}")
        if isinstance(limits, Mapping) and (
            idle := [g for g in limits if g not in gradients.groups]
        ):
            warn(f"skip_above: {some(idle)} is none of the groups {some(gradients.groups)}")

    def state(self) -> dict[str, Any]:
        """Refers to the live snapshots: the caller copies."""
        return {
            "policy": self.policy.state(),
            "stepped": sorted(self.stepped.keys() | self.inherited),
            "snapshots": [vars(snapshot) for snapshot in self.snapshots],
            "until_snapshot": self._until_snapshot,
            "wary": self._wary,
            "rolled_back_by_hand": self._rolled_back_by_hand,
        }

    def load(self, state: Mapping[str, Any], live: Mapping[str, Tensor]) -> None:
        self.policy.load(state["policy"])
        self.stepped, self.inherited = {}, set(state["stepped"])
        self.claim(live)
        self.snapshots = [Snapshot(**snapshot) for snapshot in state["snapshots"]]
        self._until_snapshot = int(state["until_snapshot"])
        self._wary = bool(state["wary"])
        self._rolled_back_by_hand = bool(state["rolled_back_by_hand"])

    def claim(self, live: Mapping[str, Tensor]) -> None:
        """Take these tensors as the ones that a loaded checkpoint had stepped under their names."""
        self.stepped.update(
            {n: p for n, p in live.items() if n in self.inherited or n in self.stepped}
        )
        for snapshot in self.snapshots:  # one taken since the load could not see them
            unseen = self.inherited.intersection(live) - snapshot.params.keys()
            snapshot.include({name: live[name] for name in unseen}, self.backend)
        self.inherited.difference_update(live)
        self._gradients, self._novel = Gradients({}, self.group_of), {}

    def use(self, backend: Backend) -> None:
        """Another optimizer's state is not in the snapshots."""
        self.backend, self.snapshots = backend, []
