"""The rate-distortion solver beside `dit`, and the measures beside their formulas."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from benchmarks.harness import OURS, Workload, eager, jitted, jitted_grad, on_host, torch_grad


def bernoulli():
    return np.array([0.2, 0.8]), 1 - np.eye(2)


def gaussian(n=64):
    grid = np.linspace(-5, 5, n)
    source = np.exp(-(grid**2) / 2)
    return source / source.sum(), (grid[:, None] - grid) ** 2


def random_problem(n=64):
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(n)), rng.random((n, n))


def beside_dit(problem, limit):
    """`dit` takes a slope, so a root finder aims it. We must prove the accuracy that it reaches."""
    from dit.rate_distortion.blahut_arimoto import blahut_arimoto
    from scipy.optimize import brentq

    source, distortion = problem()
    with jax.enable_x64():
        exact = jm.solve_rate_distortion(source, distortion, limit, tol=1e-9)
        rate, slope = float(exact.rate), -float(exact.slope)

    def with_dit():
        found = {}

        def overshoot(beta):
            # One start is enough for a convex problem; its default is 100.
            point, _ = blahut_arimoto(source, beta, lambda *_: distortion, 10_000, restarts=1)
            found[beta] = point
            return point.distortion - limit

        beta = brentq(overshoot, 0.7 * slope, 1.5 * slope, rtol=1e-3)
        return found[beta].rate + beta * (found[beta].distortion - limit)

    tol = max(abs(with_dit() - rate), 1e-6)

    def ours(source, distortion, limit):
        return jm.solve_rate_distortion(source, distortion, limit, tol=tol).rate

    return {OURS: jitted(ours, source, distortion, limit), "dit": on_host(with_dit)}


def plain_information(source, channel):
    channel = channel.astype(jnp.promote_types(channel.dtype, jnp.float32))
    output = jnp.matmul(source, channel, precision="highest")
    return (source[:, None] * channel * jnp.log2(channel / output)).sum()


def plain_distortion(source, channel, distortion):
    return (source[:, None] * channel * distortion).sum()


def plain_loss(source, logits, distortion):
    log_channel = jax.nn.log_softmax(logits)
    joint = source[:, None] * jnp.exp(log_channel)
    rate = (joint * (log_channel - jnp.log(joint.sum(0)))).sum() / np.log(2)
    return rate + 5 * jax.nn.relu((joint * distortion).sum() - 0.1)


def torch_loss(source, logits, distortion):
    log_channel = logits.log_softmax(1)
    joint = source[:, None] * log_channel.exp()
    rate = (joint * (log_channel - joint.sum(0).log())).sum() / np.log(2)
    return rate + 5 * ((joint * distortion).sum() - 0.1).relu()


def our_loss(source, logits, distortion):
    return jm.rate_distortion_loss(source, logits, distortion, 0.1, alpha=5.0)


FUNCTIONS = {
    "mutual_information": (jm.mutual_information, plain_information),
    "expected_distortion": (jm.expected_distortion, plain_distortion),
    "rate_distortion_loss": (our_loss, plain_loss),
}


def arguments(name, n, m):
    rng = np.random.default_rng(0)
    source, channel = rng.dirichlet(np.ones(n)), rng.dirichlet(np.ones(m), n)
    matrix = np.log(channel) if name == "rate_distortion_loss" else channel
    rest = [] if name == "mutual_information" else [rng.random((n, m))]
    return [each.astype(np.float32) for each in (source, matrix, *rest)]


def trained(fn, *args):
    return jitted_grad(fn, *args, argnums=(1,))


def mapped(fn, *args):
    return jitted(jax.vmap(jax.value_and_grad(fn, 1)), *(np.stack([each] * 64) for each in args))


def along_the_simplex(result):
    """A channel's rows sum to 1, so its gradient is defined up to a constant in each."""
    return result - result.mean(-1, keepdims=True) if result.ndim > 1 else result


def beside_jax(name, n, m, style=trained):
    contenders = zip((OURS, "plain JAX"), FUNCTIONS[name], strict=True)
    return {label: style(fn, *arguments(name, n, m)) for label, fn in contenders}


def loss_beside_torch(n):
    args = arguments("rate_distortion_loss", n, n)
    return beside_jax("rate_distortion_loss", n, n) | {
        "PyTorch": torch_grad(torch_loss, *args, argnums=(1,)),
        "torch.compile": torch_grad(torch_loss, *args, argnums=(1,), compiled=True),
    }


def solver_row(title, problem, limit):
    name = f"`solve_rate_distortion`, {title}, D = {limit}, value only"
    return Workload(name, partial(beside_dit, problem, limit))


def loss_row(n):
    return Workload(f"`rate_distortion_loss`, {n} × {n}", partial(loss_beside_torch, n))


WORKLOADS = [
    solver_row("Bernoulli(0.2)", bernoulli, 0.1),
    solver_row("Gaussian on 64 points", gaussian, 0.25),
    solver_row("random 64 × 64", random_problem, 0.15),
    loss_row(512),
    *(
        Workload(
            f"`{name}`, {n} × {m}{note}",
            partial(beside_jax, name, n, m, style),
            wide=True,
            compared=along_the_simplex,
        )
        for name in FUNCTIONS
        for n, m, note, style in [
            (2, 2, "", trained),
            (101, 67, "", trained),
            (1500, 1500, "", trained),
            (16, 16, ", eager, value only", eager),
            (16, 16, ", `vmap` over 64", mapped),
        ]
    ),
]
if jax.default_backend() != "cpu":
    WORKLOADS.append(loss_row(8192))
