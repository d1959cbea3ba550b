"""This process's memory, as Linux counts it."""

from pathlib import Path


def resident_mb(field: str) -> float:
    """``VmRSS`` is the resident size now, ``VmHWM`` its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
