"""The CPU time of a DMM epoch in the stepwise and the packed form, step by step in turn."""

from __future__ import annotations

import argparse
import time

import pyro
import torch

from examples.dmm import data, settings
from examples.dmm.train import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="jsb")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    chorales = data.read(data.fetch() if args.data == "jsb" else args.data)
    torch.set_num_threads(1)
    store, forms = pyro.get_param_store(), ("stepwise", "packed")
    flags = ["--recipe", "tutorial", "--lr", "1e-5"]  # low, so that no step is skipped
    trainers = {form: Trainer(settings.parse([*flags, "--form", form]), chorales) for form in forms}
    stores = {form: store.get_state() for form in forms}
    for epoch in range(args.epochs):
        seconds = dict.fromkeys(forms, 0.0)
        steps = {form: trainers[form].epoch(epoch) for form in forms}
        for _ in range(trainers["packed"].steps_per_epoch):
            for form in forms:
                with store.scope(stores[form]):
                    start = time.process_time()
                    next(steps[form])
                    seconds[form] += time.process_time() - start
        slow, fast = seconds.values()
        print(f"epoch {epoch + 1}: stepwise {slow:.2f} s, packed {fast:.2f} s, {slow / fast:.2f}x")


if __name__ == "__main__":
    main()
