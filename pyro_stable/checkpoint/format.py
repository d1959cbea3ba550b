"""The checkpoint format: tensors and plain data only, so that it loads with ``weights_only``."""

from __future__ import annotations

import os
import zipfile
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import CheckpointError
from ..files import PathLike, replacing
from ..text import first_line, printable

FORMAT = "pyro_stable.checkpoint"
VERSION = 1
PARTS = ("params", "buffers", "varied", "guard", "journals", "scaler", "random")


def plain(value: Any) -> Any:
    """A deep copy on the CPU that holds nothing but tensors, containers, numbers and text."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if isinstance(value, Mapping):
        items = {plain(key): plain(item) for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if value is None or isinstance(value, (bool, int, float, complex, str, bytes, torch.dtype)):
        return value
    raise CheckpointError(
        f"cannot save the optimizer: its state holds a {type(value).__name__}, and a checkpoint "
        "takes only tensors and plain data"
    )


def check(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise CheckpointError("not a pyro_stable checkpoint")
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"checkpoint format version {version} is newer than this pyro_stable reads "
            f"({VERSION}); upgrade pyro_stable"
        )
    missing = [part for part in PARTS if part not in state] + ["version"] * (version != VERSION)
    if missing:
        raise CheckpointError(f"the checkpoint is damaged: it has no valid {missing[0]!r}")


def write(state: Mapping[str, Any], path: PathLike) -> None:
    with replacing(path) as file:
        torch.save(state, file)


def read(path: PathLike) -> Any:
    with open(path, "rb") as file:
        try:
            # torch.load does not look at the checksums that torch.save writes.
            if (member := zipfile.ZipFile(file).testzip()) is not None:
                raise ValueError(f"wrong checksum in {member}")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # zipfile and the unpickler raise all sorts
            raise CheckpointError(
                f"{printable(os.fspath(path))}: damaged, or not a pyro_stable checkpoint "
                f"({first_line(error)})"
            ) from error
