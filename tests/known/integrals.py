"""Quadrature, and the Gaussian integrals that leave it few dimensions."""

import numpy as np
from scipy.special import logsumexp, roots_legendre

NEGLIGIBLE_NATS = 16


def integrate_line(log_density, low, high, nodes=20_000):
    """Log integral over an interval by the midpoint rule, fine enough to see every mode."""
    step = (high - low) / nodes
    return float(logsumexp(log_density(low + step * (np.arange(nodes) + 0.5))) + np.log(step))


def integrate_box(log_density, bounds, nodes=96):
    """Log integral of a density with one mode, by Gauss-Legendre on a box shrunk to fit it.

    `log_density` takes one flat array per pair of `bounds`. `nodes` may differ by axis.
    """
    box, nodes = np.array(bounds, dtype=float), np.broadcast_to(nodes, len(bounds))
    while True:
        axes, terms = _legendre_terms(log_density, box, nodes // 2)
        occupied = np.nonzero(terms > terms.max() - NEGLIGIBLE_NATS)
        previous = box.copy()
        for i, (axis, index) in enumerate(zip(axes, occupied, strict=True)):
            box[i] = np.r_[box[i, 0], axis, box[i, 1]][[index.min(), index.max() + 2]]
        if np.all(np.diff(box) > 0.8 * np.diff(previous)):
            return float(logsumexp(_legendre_terms(log_density, box, nodes)[1]))


def _legendre_terms(log_density, box, nodes):
    axes, log_weights = [], []
    for (low, high), count in zip(box, nodes, strict=True):
        roots, weights = roots_legendre(count)
        axes.append(low + (high - low) * (roots + 1) / 2)
        log_weights.append(np.log((high - low) * weights / 2))
    values = log_density(*(grid.ravel() for grid in np.meshgrid(*axes, indexing="ij")))
    return axes, values.reshape(nodes) + sum(np.ix_(*log_weights))


def integrate_coefficients(gram, log_det, count, prior_sd):
    """Log density of y ~ N(X b, V) after integrating out b ~ N(0, prior_sd).

    `gram` is [X y]' V^-1 [X y], `log_det` is log |V| and `count` is the length of y.
    Leading axes broadcast.
    """
    prior_sd = np.asarray(prior_sd, dtype=float)
    scale = np.concatenate([prior_sd, np.ones((*prior_sd.shape[:-1], 1))], axis=-1)
    # Adding one to the last entry too keeps the matrix positive definite when y is zero.
    scaled = gram * scale[..., :, None] * scale[..., None, :] + np.eye(scale.shape[-1])
    pivots = np.diagonal(np.linalg.cholesky(scaled), axis1=-2, axis2=-1)
    misfit = pivots[..., -1] ** 2 - 1
    shrinkage = np.log(pivots[..., :-1]).sum(axis=-1)
    return -0.5 * (count * np.log(2 * np.pi) + log_det + misfit) - shrinkage


def regression_marginal(design, y, prior_sd, sigma):
    """Log density of y ~ N(design b, sigma) after integrating out b ~ N(0, prior_sd)."""
    table = np.column_stack([design, y])
    variance = np.asarray(sigma, dtype=float) ** 2
    gram = table.T @ table / variance[..., None, None]
    return integrate_coefficients(gram, len(y) * np.log(variance), len(y), prior_sd)


def mixed_marginal(fixed, varying, group, y, prior_sd, effect_cov, sigma):
    """As `regression_marginal`, with N(0, effect_cov) coefficients on `varying` in each group.

    `effect_cov` and `sigma` have one leading axis, over quadrature points.
    """
    table = np.column_stack([fixed, y])
    membership = np.asarray(group)[:, None] == np.unique(group)
    squares = np.einsum("ng,nqr->gqr", membership, varying[:, :, None] * varying[:, None, :])
    crosses = np.einsum("ng,nqa->gqa", membership, varying[:, :, None] * table[:, None, :])
    variance = sigma[:, None, None] ** 2
    relative_cov = effect_cov / variance
    gram, log_det = table.T @ table, len(y) * np.log(sigma**2)
    # Woodbury's identity, once for all the groups that share a design.
    for square in np.unique(squares, axis=0):
        alike = crosses[(squares == square).all(axis=(1, 2))]
        inner = np.eye(len(square)) + relative_cov @ square
        outer = np.einsum("gqa,grb->qrab", alike, alike)
        gram = gram - np.tensordot(np.linalg.solve(inner, relative_cov), outer)
        log_det = log_det + len(alike) * np.linalg.slogdet(inner)[1]
    return integrate_coefficients(gram / variance, log_det, len(y), prior_sd)


def with_intercept(rows, *names):
    """The design matrix of an intercept and the named columns."""
    return np.column_stack([np.ones(len(rows)), rows[list(names)].to_numpy(dtype=float)])
