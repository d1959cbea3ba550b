"""Writes and reads checkpoint files."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

from .._files import PathLike, replacing
from .._text import first_line, printable
from ..errors import CheckpointError


def write_checkpoint(state: Mapping[str, Any], path: PathLike) -> None:
    with replacing(path) as file:
        torch.save(state, file)


def read_checkpoint(path: PathLike) -> Any:
    with open(path, "rb") as file:
        try:
            # torch.load does not look at the checksums that torch.save writes.
            if (member := zipfile.ZipFile(file).testzip()) is not None:
                raise ValueError(f"wrong checksum in {member}")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # zipfile and the unpickler raise many different types.
            raise CheckpointError(
                f"{printable(os.fspath(path))}: damaged, or not a pyro_stable checkpoint "
                f"({first_line(error)})"
            ) from error
