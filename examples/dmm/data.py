"""JSB Chorales from a file or a download, and generated music for when there is neither.

The chorales, at quarter notes and in this split, were prepared by Boulanger-Lewandowski, Bengio
and Vincent (2012).
"""

from __future__ import annotations

import gzip
import hashlib
import http.client
import io
import json
import os
import pickle
import random
import urllib.request
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .networks import KEYS

LOWEST_NOTE = 21
SPLITS = ("train", "valid", "test")
JSB_URL = (
    "https://raw.githubusercontent.com/pyro-ppl/datasets/"
    "5550dbedbe0ec1af5a63a82ffb3bb15c27cd7081/polyphonic/jsb_chorales.pickle"
)
JSB_SHA256 = "69dc4c3e52800959ac0ab3b82aa3e5f55285ce64f1705acb3e3a8ef77a5c051c"
MAX_DOWNLOAD = 16 * 2**20

Data = dict[str, list[Tensor]]  # for each split, one (time, 88) piano roll per sequence


class DataError(ValueError):
    pass


class _NumberType:
    """Stands in for ``numpy.dtype``, so that a pickle can describe a number and nothing else."""

    def __init__(self, code: str, *_: Any) -> None:
        if code not in {f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)}:
            raise pickle.UnpicklingError(f"it holds the numpy type {code!r}, which is no number")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _scalar(kind: _NumberType, raw: bytes | str) -> Any:
    return np.frombuffer(_latin1(raw), kind.dtype).item()


def _latin1(raw: bytes | str, _encoding: str = "") -> bytes:
    return raw.encode("latin1") if isinstance(raw, str) else raw


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "dtype"): _NumberType,
            ("numpy.core.multiarray", "scalar"): _scalar,
            ("numpy._core.multiarray", "scalar"): _scalar,
            ("_codecs", "encode"): _latin1,  # how protocol 2 spells a scalar's bytes
        }
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(
                f"it asks for {module}.{name}; only numpy scalars are allowed"
            )
        return allowed[module, name]


def _parse(raw: bytes) -> Any:
    if raw[:2] == b"\x1f\x8b":
        try:
            raw = gzip.decompress(raw)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"damaged gzip ({error})") from None
    if not raw.strip():
        raise DataError("the file is empty")
    if raw.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"["):
        try:
            return json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise DataError(f"not valid JSON: {error}") from None
    try:
        return _Unpickler(io.BytesIO(raw), encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise DataError(f"neither JSON nor a usable pickle: {error}") from None


def _piano_roll(sequence: Any, where: str) -> Tensor:
    if not isinstance(sequence, (list, tuple)) or not sequence:
        raise DataError(f"{where} is not a list of one or more time steps")
    roll = np.zeros((len(sequence), KEYS), dtype=np.float32)
    for t, notes in enumerate(sequence):
        if not isinstance(notes, (list, tuple)):
            raise DataError(f"{where}[{t}] is not a list of notes")
        for note in notes:
            if type(note) not in (int, float) or note not in range(LOWEST_NOTE, LOWEST_NOTE + KEYS):
                raise DataError(f"{where}[{t}] holds {note!r:.40}, not a MIDI note from 21 to 108")
            roll[t, int(note) - LOWEST_NOTE] = 1
    return torch.from_numpy(roll)


def _piano_rolls(splits: Any) -> Data:
    if not isinstance(splits, dict):
        raise DataError("expected a dict with the keys train, valid and test")
    for split in SPLITS:
        if not isinstance(splits.get(split), (list, tuple)) or not splits[split]:
            raise DataError(f"'{split}' is missing, or is not a list of one or more sequences")
    return {s: [_piano_roll(x, f"{s}[{i}]") for i, x in enumerate(splits[s])] for s in SPLITS}


def read(path: str | Path) -> Data:
    """A pickle or JSON file: for each split, sequences of time steps, each a list of MIDI notes."""
    try:
        return _piano_rolls(_parse(Path(path).read_bytes()))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def fetch(url: str = JSB_URL, sha256: str = JSB_SHA256, cache: Path | None = None) -> Path:
    """The path of a checked copy, downloaded only if the cache has none."""
    cache = (
        cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pyro_stable"
    )
    path = cache / url.rpartition("/")[2]
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            raw = response.read(MAX_DOWNLOAD)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(f"cannot download {url} ({error}); pass a copy with --data PATH") from None
    if (found := hashlib.sha256(raw).hexdigest()) != sha256:
        raise DataError(f"the download from {url} has SHA-256 {found}, not {sha256}")
    cache.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.write_bytes(raw)
    return partial.replace(path)


def generate(sizes: tuple[int, ...] = (120, 30, 30), lengths: tuple[int, int] = (24, 48)) -> Data:
    """Four voices over common chord progressions, in a few major keys. Always the same."""
    rng = random.Random(0)
    scale = (0, 2, 4, 5, 7, 9, 11)
    follows = {0: (0, 3, 4, 5, 1), 1: (4, 4, 1), 3: (4, 0, 1, 3), 4: (0, 0, 5, 4), 5: (3, 1, 5)}

    def chorale() -> list[list[int]]:
        key, degree, voices, steps = rng.choice((0, 5, 7)), 0, [48, 57, 64, 72], []
        for _ in range(rng.randint(*lengths)):
            triad = [(key + scale[(degree + 2 * i) % 7]) % 12 for i in range(3)]
            for i, centre in enumerate((48, 57, 64, 72)):
                tones = triad if i else triad[:1]  # the bass takes the root
                options = [n for n in range(centre - 6, centre + 7) if n % 12 in tones]
                voices[i] = min((abs(n - voices[i]), n) for n in options)[1]
            steps.append(list(voices))
            degree = rng.choice(follows[degree])
        return steps

    return _piano_rolls(
        {s: [chorale() for _ in range(n)] for s, n in zip(SPLITS, sizes, strict=True)}
    )


def batch(rolls: list[Tensor], shape: tuple[int, int] | None = None) -> tuple[Tensor, Tensor]:
    """Padded notes and lengths, longest first. ``shape`` pads to fixed (sequences, time)."""
    rolls = sorted(rolls, key=len, reverse=True)
    notes, lengths = pad_sequence(rolls, batch_first=True), torch.tensor([len(r) for r in rolls])
    if shape is not None:
        extra = shape[0] - len(rolls)
        notes = torch.nn.functional.pad(notes, (0, 0, 0, shape[1] - notes.size(1), 0, extra))
        lengths = torch.nn.functional.pad(lengths, (0, extra))
    return notes, lengths


def note_frequencies(rolls: list[Tensor]) -> Tensor:
    """With half a count added each way, so that an unheard note is not impossible."""
    steps = torch.cat(rolls)
    return (steps.sum(0) + 0.5) / (len(steps) + 1)


def baseline(data: Data, split: str) -> float:
    """The negative log-likelihood per time step under constant note frequencies."""
    keys = torch.distributions.Bernoulli(note_frequencies(data["train"]))
    return float(-keys.log_prob(torch.cat(data[split])).sum(1).mean())
