"""Simulated studies in which a model gains a term after 1,000 rows, and then gets 100 more."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

import pymc_newhyp as nh

SEEN, LATER, GROUPS = 1000, 100, 8
OLD_EFFECTS = {"x": 0.4, "w": -0.3}
INTERCEPTS = {"normal": 0.0, "logistic": -0.3, "Poisson": 1.0}
# About the standard deviation of one row's estimate of its linear predictor.
NOISE = {"normal": 1.0, "logistic": 2.1, "Poisson": 0.57}


class Setting(NamedTuple):
    """`effect` is in standard errors of an estimate from the later rows alone."""

    outcome: str
    addition: str
    effect: float


SETTINGS = [
    Setting("normal", "confounder", 2),
    Setting("normal", "confounder", 5),
    Setting("normal", "independent", 0),
    Setting("normal", "factor", 5),
    Setting("normal", "square", 2),
    Setting("normal", "column and square", 5),
    Setting("normal", "group intercepts", 2),
    Setting("logistic", "confounder", 5),
    Setting("logistic", "independent", 2),
    Setting("logistic", "factor", 0),
    Setting("Poisson", "confounder", 2),
    Setting("Poisson", "column and square", 0),
    Setting("Poisson", "square", 5),
]


class Study:
    def __init__(self, setting, seed):
        self.setting, self.seed = setting, seed
        rng, addition = np.random.default_rng([seed, SETTINGS.index(setting)]), setting.addition
        x, w, own = rng.normal(size=(3, SEEN + LATER))
        rows = pd.DataFrame({"x": x, "w": w})
        size = setting.effect * NOISE[setting.outcome] / np.sqrt(LATER)
        self.new, eta = {}, INTERCEPTS[setting.outcome] + rows @ pd.Series(OLD_EFFECTS)
        if addition in ("confounder", "independent", "column and square"):
            shared = {"independent": 0 * x, "confounder": 0.7 * x}.get(
                addition, 0.5 * x + 0.2 * x**2
            )
            rows["z"], self.new["b_z"] = shared + 0.7 * own, size / 0.7
            eta += self.new["b_z"] * rows["z"]
        if "square" in addition:
            self.new["b_square"] = -size / np.sqrt(2)
            eta += self.new["b_square"] * x**2
        if addition == "factor":
            rows["level"] = np.digitize(0.5 * x + own, [-0.5, 0.5])
            self.new["contrast"] = size * np.sqrt(6) * np.array([0.5, 1])
            eta += np.r_[0, self.new["contrast"]][rows["level"]]
        if addition == "group intercepts":
            rows["group"] = rng.integers(GROUPS, size=len(x))
            self.new["by_group"] = rng.normal(0, size * np.sqrt(GROUPS), GROUPS)
            eta += self.new["by_group"][rows["group"]]
        draw = {
            "normal": rng.normal,
            "logistic": lambda eta: rng.binomial(1, expit(eta)),
            "Poisson": lambda eta: rng.poisson(np.exp(eta)),
        }
        self.rows = rows.assign(y=draw[setting.outcome](eta))

    def model(self, rows, new=()):
        with pm.Model() as model:
            x, w = (pm.Data(name, rows[name]) for name in OLD_EFFECTS)
            eta = pm.Normal("a", 0, 10) + pm.Normal("b_x", 0, 10) * x + pm.Normal("b_w", 0, 10) * w
            if "b_z" in new:
                eta += pm.Normal("b_z", 0, 10) * pm.Data("z", rows["z"])
            if "b_square" in new:
                eta += pm.Normal("b_square", 0, 10) * x**2
            if "contrast" in new:
                levels = pm.math.concatenate([[0], pm.Normal("contrast", 0, 10, shape=2)])
                eta += levels[pm.Data("level", rows["level"])]
            if "by_group" in new:
                effects = pm.HalfNormal("spread", 2) * pm.Normal("offset", shape=GROUPS)
                eta += pm.Deterministic("by_group", effects)[pm.Data("group", rows["group"])]
            y = pm.Data("y", rows["y"])
            if self.setting.outcome == "normal":
                pm.Normal("outcome", eta, pm.HalfNormal("sigma", 5), observed=y)
            elif self.setting.outcome == "logistic":
                pm.Bernoulli("outcome", logit_p=eta, observed=y)
            else:
                pm.Poisson("outcome", pm.math.exp(eta), observed=y)
        return model

    def ensemble(self, draws=1000, **options):
        first, later = self.rows[:SEEN], self.rows[SEEN:]
        models = {"old": self.model(first)}
        ensemble = nh.Ensemble(models, draws=draws, progressbar=False, random_seed=self.seed)
        return ensemble.add("new", self.model(later, self.new), **options).update(later)

    def covered(self):
        """The shares of the new effects and of the old ones that their 90% intervals cover."""
        posterior = self.ensemble()["new"].idata["posterior"]

        def share(truths):
            ends = {
                n: posterior[n].quantile([0.05, 0.95], ["chain", "draw"]).values for n in truths
            }
            return np.hstack(
                [(low <= truths[n]) & (truths[n] <= high) for n, (low, high) in ends.items()]
            ).mean()

        return share(self.new), share({f"b_{name}": x for name, x in OLD_EFFECTS.items()})
