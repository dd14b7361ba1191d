"""An average never blends one component of a mixture with another."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_newhyp as nh
from tests.lines import start

Y = np.random.default_rng(0).normal([-3] * 30 + [3] * 10)
CENTRES = [Y[:30].mean(), Y[30:].mean()]


def mixture(weights, means, observe=None):
    with pm.Model() as model:
        w, mu = weights(), means()
        pm.Deterministic("overall", (w * mu).sum())
        (observe or (lambda w, mu: pm.NormalMixture("y", w, mu, 1, observed=Y)))(w, mu)
    return model


def both(share):
    return pt.stack([pm.Deterministic("first", share), 1 - share])


def dirichlet():
    return both(pm.Dirichlet("w", [1, 1])[0])


def vector(centres=0):
    return lambda: pm.Normal("mu", centres, 5, shape=2)


def by_hand(w, mu):
    def logp(value, w, mu):
        return pt.logsumexp(pt.log(w) + pm.logp(pm.Normal.dist(mu), value[:, None]), axis=1)

    pm.CustomDist("y", w, mu, logp=logp, signature="(k),(k)->()", observed=Y)


def mean(ens, name):
    return ens.average(name)["posterior"][name].mean(["chain", "draw"]).to_numpy()


@pytest.mark.parametrize(
    "model",
    [
        mixture(dirichlet, vector()),
        mixture(lambda: both(pm.Beta("w", 1, 1)), vector()),
        mixture(lambda: both(pt.sigmoid(pm.Normal("w", 0, 2))), vector()),
        mixture(dirichlet, vector(), by_hand),
    ],
    ids=["dirichlet", "one share", "its logit", "by hand"],
)
def test_interchangeable_components_come_in_order(model):
    ens = start({"m": model})
    np.testing.assert_allclose(mean(ens, "mu"), CENTRES, atol=0.1)
    assert mean(ens, "first") == pytest.approx(0.74, abs=0.03)


def apart():
    return pm.Deterministic("mu", pt.stack([pm.Normal("a", 0, 5), pm.Normal("b", 0, 5)]))


@pytest.mark.parametrize("means", [apart, vector([-0.5, 0.5])], ids=["two names", "unequal priors"])
def test_components_that_swap_labels_are_not_averaged(means, tmp_path):
    ens = start({"m": mixture(dirichlet, means)})
    with pytest.raises(nh.NewhypError, match="'mu' belongs to a mixture.*ordered"):
        ens.average("mu")
    assert mean(ens, "overall") == pytest.approx(Y.mean(), abs=0.15)
    ens.report(tmp_path / "report.html")
    assert "swap labels" in (tmp_path / "report.html").read_text()


def test_hypotheses_that_number_their_components_differently_are_not_averaged():
    def pinned(centres):
        return mixture(dirichlet, lambda: pm.Normal("mu", centres, 1))

    alike = start(
        {"a": pinned([-3, 3]), "b": mixture(dirichlet, vector())}, weights={"a": 1, "b": 1}
    )
    np.testing.assert_allclose(mean(alike, "mu"), CENTRES, atol=0.1)
    with pytest.raises(nh.NewhypError, match="do not number those alike"):
        start({"a": pinned([-3, 3]), "b": pinned([3, -3])}).average("mu")


def test_labels_that_swap_are_noticed_from_the_draws_alone():
    def in_plain_sums(w, mu):
        def logp(value, w, first, second):
            one, other = (pt.exp(pm.logp(pm.Normal.dist(x), value)) for x in (first, second))
            return pt.log(w * one + (1 - w) * other)

        pm.CustomDist("y", w[0], mu[0], mu[1], logp=logp, observed=Y)

    ens = start({"m": mixture(dirichlet, vector(), in_plain_sums)})
    for name in ("mu", "first"):
        with pytest.raises(nh.NewhypError, match=f"'{name}' belongs to a mixture"):
            ens.average(name)
    assert mean(ens, "overall") == pytest.approx(Y.mean(), abs=0.15)
