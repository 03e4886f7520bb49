"""Writes the table of the determinants' float32 errors: `python -m benchmarks.accuracy`."""

import itertools

import jax
import numpy as np

import jaxmask as jm
from benchmarks.report import TABLES
from tests.diversity.reference import collapsed, kernel_matrix, log_det_and_gradient, relative_error

GAPS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-6)
SHAPES = ("pairs", "clusters", "whole", "nested")
KERNELS = {
    "Inverse, Euclidean (the default)": jm.InverseKernel(),
    "Exponential, Euclidean": jm.ExponentialKernel(),
    "Inverse, Manhattan": jm.InverseKernel("manhattan"),
    "Exponential, Manhattan": jm.ExponentialKernel("manhattan"),
    "Inverse, squared Euclidean": jm.InverseKernel("sqeuclidean"),
    "Gaussian": jm.ExponentialKernel("sqeuclidean"),
    "Inverse, cosine distance": jm.InverseKernel("cosine"),
    "`CosineKernel`": jm.CosineKernel(),
    "The default, as your own function": lambda x, y: jm.InverseKernel()(x),
}


def exact(x, kernel):
    """NumPy's float64, but for the cosines' gradients, which come from jaxmask's own."""
    kernel = (
        kernel
        if isinstance(kernel, jm.InverseKernel | jm.ExponentialKernel | jm.CosineKernel)
        else jm.InverseKernel()
    )
    if getattr(kernel, "metric", "cosine") != "cosine":
        return log_det_and_gradient(x, kernel)
    with jax.enable_x64():
        gradient = np.asarray(jax.grad(jm.log_dpp_diversity)(x.astype(np.float64), kernel=kernel))
    return np.linalg.slogdet(kernel_matrix(x, kernel))[1], gradient


def cell(kernel, gap):
    errors = []
    for shape, seed in itertools.product(SHAPES, range(2)):
        x = collapsed(shape, gap, n=100, d=128, seed=seed)
        value, gradient = jax.value_and_grad(jm.log_dpp_diversity)(x, kernel=kernel)
        if value == -np.inf:
            return "singular"
        expected, expected_gradient = exact(x, kernel)
        errors.append((abs(float(value) - expected), relative_error(gradient, expected_gradient)))
    return " / ".join(f"{worst:.0e}".replace("e-0", "e-") for worst in np.max(errors, axis=0))


lines = [
    "# Accuracy of the determinants",
    "",
    "Written by `python -m benchmarks.accuracy`. Each cell is the error of `log_dpp_diversity` in",
    "float32 against float64: absolute in the value / relative in the gradient. It is the worst",
    "over sets of 100 standard normal samples with 128 features, collapsed to the given gap in",
    "pairs, clusters, nested clusters and as a whole. `singular` means that some set gave `-inf`.",
    "",
    f"| Kernel | {' | '.join(f'Gap {gap:.0e}'.replace('e-0', 'e-') for gap in GAPS)} |",
    "|---" * (len(GAPS) + 1) + "|",
    *(
        f"| {name} | {' | '.join(cell(kernel, gap) for gap in GAPS)} |"
        for name, kernel in KERNELS.items()
    ),
]
print(*lines, sep="\n")
(TABLES / "accuracy.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
