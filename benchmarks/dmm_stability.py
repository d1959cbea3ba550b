"""Which DMM runs survive ten epochs: stock Pyro against StableSVI, with and without detachment."""

from __future__ import annotations

import argparse
import math
import warnings

import torch

from examples.dmm import data, settings
from examples.dmm.train import Trainer

EPOCHS = 10


def run(chorales: data.Data, flags: list[str]) -> tuple[str, int, int]:
    """The outcome as a table cell, the skips and the rollbacks."""
    trainer = Trainer(settings.parse(["--recipe", "tutorial", *flags]), chorales)
    steps = 0
    try:
        for epoch in range(EPOCHS):
            for _ in trainer.epoch(epoch):
                steps += 1
        score = trainer.evaluate("valid")
        outcome = f"{score:.3g}" if score > 1e3 or not math.isfinite(score) else f"{score:.2f}"
    except (ValueError, RuntimeError):
        outcome = f"dies at {steps}"
    counts = getattr(trainer.svi, "counts", {})
    return outcome, counts.get("skipped", 0), counts.get("rollbacks", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="jsb")
    parser.add_argument("--lr", nargs="+", default=["3e-4", "1e-3", "3e-3", "1e-2"])
    parser.add_argument("--only", help="one of the four kinds of run, by name")
    args = parser.parse_args()
    chorales = data.read(data.fetch() if args.data == "jsb" else args.data)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    detach = ["--detach-every", "8"]
    kinds = {
        "stock": (["--stock"], 5),
        "StableSVI": ([], 5),
        "stock, detached": (["--stock", *detach], 2),
        "StableSVI, detached": (detach, 2),
    }
    print("| lr | Run | Validation, by seed | Skips | Rollbacks |\n|---|---|---|---|---|")
    for lr in args.lr:
        for name, (flags, seeds) in kinds.items():
            if args.only in (None, name):
                runs = [run(chorales, [*flags, "--lr", lr, "--seed", str(s)]) for s in range(seeds)]
                cells = [", ".join(map(str, column)) for column in zip(*runs, strict=True)]
                cells[1:] = ["", ""] if "--stock" in flags else cells[1:]
                print(f"| {lr} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
