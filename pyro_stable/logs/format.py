"""The log format: one header line, then one line of strict JSON per step."""

from __future__ import annotations

import json
import math
import platform
import sys
from collections.abc import Mapping
from functools import lru_cache
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

from .. import __version__
from ..finding import Finding, Notes
from ..report import REASONS, GroupReport, Groups, StepReport, packed

FORMAT = "pyro_stable.log"
VERSION = 2
MAX_LINE_BYTES = 16 * 2**20

_SPELLED = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_GROUP_FIELDS = itemgetter(*GroupReport._fields)


class Stamp(NamedTuple):
    """When a step ended, in seconds since 1970, and the largest learning rate that it had."""

    time: float
    lr: float | None


class LogLine(NamedTuple):
    """One step of a log.

    Attributes:
        unlogged: How many healthy steps before it were left out.
        notes: The monitors' notes, if they have changed since the line before.
        stamp: Version 1 has none.
    """

    report: StepReport
    unlogged: int
    notes: Notes | None
    stamp: Stamp | None


def to_strict_json(value: Any) -> Any:
    """Make nested data strict JSON: NaN and the infinities become three distinct strings."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if value != value else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, Mapping):
        return {key: to_strict_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_strict_json(item) for item in value]
    return value


def describe_run(options: Mapping[str, Any], optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a header says of a run, as plain data."""
    versions = {"pyro_stable": __version__, "python": platform.python_version()}
    for name in ("pyro", "torch"):  # Reading a log must not import them.
        versions[name] = str(getattr(sys.modules.get(name), "__version__", "unknown"))
    return {"options": options, "optimizer": _plain(optimizer), "versions": versions}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Real) or getattr(value, "shape", None) == ():
        return float(value)
    return getattr(value, "__name__", type(value).__name__)


def encode_header(run: Mapping[str, Any]) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **to_strict_json(run)}) + "\n"


@lru_cache(maxsize=16)
def _template(names: tuple[str, ...]) -> str:
    group = ",".join(f'"{field}":%s' for field in GroupReport._fields)
    groups = ",".join(f"{json.dumps(name).replace('%', '%%')}:{{{group}}}" for name in names)
    return (
        '{"step":%d,"applied":%s,"rolled_back":%s,"reason":%s,"detail":%s,'
        f'"loss":%s,"raw_norm":%s,"effective_norm":%s,"lr_scale":%s,"groups":{{{groups}}}%s}}\n'
    )


def encode(
    report: StepReport, unlogged: int = 0, notes: Notes | None = None, stamp: Stamp | None = None
) -> str:
    """Return a report as one line. ``unlogged`` healthy steps before it were left out.

    This runs on every step, and filling a template costs a third of what ``json.dumps`` does.
    """
    groups = packed(report.groups)
    numbers: list[Any] = [report.loss, report.raw_norm, report.effective_norm, report.lr_scale]
    numbers += groups.numbers()
    if type(report.loss) is not float or not math.isfinite(sum(numbers)):
        numbers = [
            x if type(x) is float and math.isfinite(x) else json.dumps(to_strict_json(x))
            for x in numbers
        ]
    return _template(groups.names) % (
        report.step,
        "true" if report.applied else "false",
        "true" if report.rolled_back else "false",
        f'"{report.reason}"' if report.reason else "null",
        json.dumps(report.detail) if report.detail else '""',
        *numbers,
        (f',"time":{stamp.time:.3f}' if stamp else "")
        + (
            f',"lr":{float(stamp.lr)!r}'
            if stamp and stamp.lr is not None and stamp.lr < math.inf
            else ""
        )
        + (f',"unlogged":{unlogged}' if unlogged else "")
        + (f',"notes":{json.dumps(encode_notes(notes))}' if notes else ""),
    )


def encode_notes(notes: Notes) -> dict[str, Any]:
    return {
        "findings": [
            {"kind": f.kind, "groups": f.groups, "evidence": f.evidence, "advice": f.advice}
            for f in notes.findings
        ],
        "not_checked": list(notes.not_checked),
        "skip_evidence": dict(notes.skip_evidence),
        "data": notes.data,
        "objective_fixed_since": notes.objective_fixed_since,
        "largest_params": dict(notes.largest_params),
        "clamp_was_checked": notes.clamp_was_checked,
        "planned_lr_scale": notes.planned_lr_scale,
    }


def parse(line: str) -> Any:
    """Parse JSON, or raise ``ValueError`` with the cause."""
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def decode_header(record: Any) -> dict[str, Any]:
    """Check a header, and return its ``options``, ``optimizer`` and ``versions``."""
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError("not a pyro_stable log (its first line is not a log header)")
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("the header has no valid format version")
    if version > VERSION:
        raise ValueError(
            f"log format version {version} is newer than this pyro_stable reads ({VERSION}); "
            "upgrade pyro_stable"
        )
    parts = {key: record.get(key, {}) for key in ("options", "optimizer", "versions")}
    for key, part in parts.items():
        if not isinstance(part, dict):
            raise ValueError(f"the header's {key} are not an object")
    return parts


def _number(value: Any, field: str) -> float:
    if type(value) is float:
        return value
    if type(value) is int and abs(value) < 1e308:
        return float(value)
    if type(value) is str and value in _SPELLED:
        return _SPELLED[value]
    raise ValueError(f"{field} is not a number")


def _typed(record: dict[str, Any], field: str, kind: type) -> Any:
    value = record[field]
    if type(value) is not kind or (type(value) is int and not 0 <= value < 2**53):
        expected = {
            int: "a count",
            bool: "true or false",
            str: "a string",
            dict: "an object",
            list: "a list",
        }
        raise ValueError(f"{field} is not {expected[kind]}")
    return value


@lru_cache(maxsize=16)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return one and the same tuple for all reports that have these groups, to save memory."""
    return names


def _texts(record: dict[str, Any], field: str, kind: type) -> Any:
    """Return a list of strings, or an object whose values are strings."""
    value = _typed(record, field, kind)
    if not all(type(item) is str for item in (value.values() if kind is dict else value)):
        raise ValueError(f"{field} holds something other than strings")
    return value


def _finding(record: Any) -> Finding:
    if not isinstance(record, dict):
        raise ValueError("a finding is not an object")
    evidence, advice = _typed(record, "evidence", str), _typed(record, "advice", str)
    return Finding(_typed(record, "kind", str), _texts(record, "groups", list), evidence, advice)


def decode_notes(record: dict[str, Any]) -> Notes:
    since = record["objective_fixed_since"]
    return Notes(
        tuple(map(_finding, _typed(record, "findings", list))),
        tuple(_texts(record, "not_checked", list)),
        _texts(record, "skip_evidence", dict),
        _typed(record, "data", str),
        None if since is None else _typed(record, "objective_fixed_since", int),
        _texts(record, "largest_params", dict),
        _typed(record, "clamp_was_checked", bool),
        _number(record["planned_lr_scale"], "planned_lr_scale"),
    )


def decode(record: Any) -> LogLine:
    """Read a parsed line of version 1 or 2. Unknown fields are ignored."""
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    if "format" in record and "step" not in record:
        raise ValueError("a second header; two logs seem to have been joined")
    try:
        groups, loss = _typed(record, "groups", dict), record["loss"]
        numbers = [
            x if type(x) is float else _number(x, "a group's value")
            for group in groups.values()
            for x in _GROUP_FIELDS(group)
        ]
        if isinstance(loss, list):
            loss = tuple(_number(part, "loss") for part in loss)
        elif loss is not None:
            loss = _number(loss, "loss")
        report = StepReport(
            _typed(record, "step", int),
            loss,
            _typed(record, "applied", bool),
            record["reason"],
            _number(record["raw_norm"], "raw_norm"),
            _number(record["effective_norm"], "effective_norm"),
            Groups(_shared(tuple(groups)), numbers),
            _typed(record, "rolled_back", bool),
            _number(record["lr_scale"], "lr_scale"),
            _typed(record, "detail", str),
        )
        notes = decode_notes(_typed(record, "notes", dict)) if "notes" in record else None
        lr = _number(record["lr"], "lr") if "lr" in record else None
        stamp = Stamp(_number(record["time"], "time"), lr) if "time" in record else None
    except KeyError as error:
        raise ValueError(f"the field {error} is missing") from None
    except TypeError:
        raise ValueError("a group is not an object") from None
    if report.reason not in REASONS and not (report.reason is None and report.applied):
        raise ValueError(f"reason is not one of {', '.join(REASONS)}")
    return LogLine(
        report, _typed(record, "unlogged", int) if "unlogged" in record else 0, notes, stamp
    )
