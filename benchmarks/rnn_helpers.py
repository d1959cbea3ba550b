"""The RNN helpers on a case where they help: a tanh RNN whose backward pass alone explodes.

The RNN is the guide of a linear Gaussian state space model, over 400 time steps. The score is the
sd of the error in the latent path. The noisy observations themselves have an error of 0.5.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import Tensor, nn

from pyro_stable import DivergenceError, StableSVI
from pyro_stable.rnn import bound_gradient, gradient_by_lag, truncate

LENGTH, SEQUENCES, HIDDEN = 400, 8, 64
KINDS = ("stock", "StableSVI", "with truncate(every=8)", "with bound_gradient(h, 10)")


def simulate() -> tuple[Tensor, Tensor]:
    path = torch.zeros(LENGTH, SEQUENCES)
    for t in range(1, LENGTH):
        path[t] = 0.9 * path[t - 1] + 0.436 * torch.randn(SEQUENCES)
    return path, path + 0.5 * torch.randn(LENGTH, SEQUENCES)


def chaotic_rnn() -> nn.RNN:
    rnn = nn.RNN(1, HIDDEN)
    nn.init.normal_(dict(rnn.named_parameters())["weight_hh_l0"], std=2.5 / HIDDEN**0.5)
    return rnn


def bounded_states(rnn: nn.RNN, inputs: Tensor) -> Tensor:
    """Bounding every eighth state is enough, and far faster than bounding each."""
    outputs, h = [], None
    for chunk in inputs.split(8):
        output, h = rnn(chunk, bound_gradient(h, 10.0))
        outputs.append(output)
    return torch.cat(outputs)


def run(kind: str, seed: int, steps: int) -> str:
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    (path, x), rnn, head = simulate(), chaotic_rnn(), nn.Linear(HIDDEN, 2)
    truncate(rnn, 8 if "truncate" in kind else None)
    states: Callable[[Tensor], Tensor] = (
        (lambda inputs: bounded_states(rnn, inputs))
        if "bound" in kind
        else (lambda inputs: rnn(inputs)[0])
    )

    def model() -> None:
        z = pyro.sample("z", dist.Normal(torch.zeros_like(x), 1.0).mask(False).to_event(2))
        pyro.factor("dynamics", dist.Normal(0.9 * z[:-1], 0.436).log_prob(z[1:]).sum())
        pyro.sample("x", dist.Normal(z, 0.5).to_event(2), obs=x)

    def guide() -> Tensor:
        pyro.module("rnn", rnn)
        loc, raw = pyro.module("head", head)(states(x[..., None])).unbind(-1)
        pyro.sample("z", dist.Normal(loc, nn.functional.softplus(raw) + 1e-3).to_event(2))
        return loc

    svi = (SVI if kind == "stock" else StableSVI)(
        model, guide, pyro.optim.ClippedAdam({"lr": 0.01}), Trace_ELBO()
    )
    try:
        for _ in range(steps):
            svi.step()
    except (ValueError, RuntimeError) as error:
        return "gives up" if isinstance(error, DivergenceError) else "dies"
    skips = getattr(svi, "counts", {}).get("skipped")
    return f"{(guide().detach() - path).std():.2f}" + (f" ({skips})" if skips else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=250)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    pyro.set_rng_seed(0)
    inputs = simulate()[1][..., None]
    growth = gradient_by_lag(chaotic_rnn(), inputs)
    print("Growth of the gradient by lag:", {lag: f"{growth[lag]:.2g}" for lag in (8, 100, 200)})
    print("| Run | Error (and skips), by seed |\n|---|---|")
    for kind in KINDS:
        print(
            f"| {kind} | {', '.join(run(kind, s, args.steps) for s in range(args.seeds))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
