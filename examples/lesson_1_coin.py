"""
Lesson 1: a coin, and a second hypothesis about it
==================================================

Bayes' rule shares probability among hypotheses that were listed before the data came. It does not
say what to give one that we think of later. Kárný (2021) answers in two steps: a weight
(Proposition 1) and a prior (Proposition 3). For a coin, both fit on a blackboard.

The coin is simulated, so that we know the truth: it lands heads 65% of the time.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

import pymc_newhyp as nh

flips = np.random.default_rng(3).binomial(1, 0.65, 220)
early, later = flips[:20], flips[20:]
print(f"{early.sum()} heads in the first {len(early)} flips")

# %%
# So far our only hypothesis has been that the coin is *fair*. Now we wonder whether it is *bent*,
# with an unknown chance :math:`\theta` of heads.
#
# The weight, by hand
# -------------------
# A new idea is no evidence about the old ones, so their weights :math:`p` keep their ratios. All
# that is free is the share :math:`w` that they hand over. Proposition 1 takes the table
# :math:`((1 - w)\,p,\ w)` that is closest, in relative entropy, to equal weights. We search for it,
# for our lone hypothesis and for two other tables, and compare with the closed form
#
# .. math:: w = \frac{1}{1 + \exp(\text{entropy of } p)}.

shares = np.linspace(0.001, 0.999, 999)

fig, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
for old in ([1.0], [0.9, 0.1], [0.5, 0.5]):
    tables = np.column_stack([np.outer(1 - shares, old), shares])
    distance = stats.entropy(tables, np.ones_like(tables), axis=1)
    best = shares[distance.argmin()]
    formula = 1 / (1 + np.exp(stats.entropy(old)))
    library = nh.extend_weights(dict(enumerate(old)), "new")["new"]
    print(f"{old!s:11} search {best:.3f}   formula {formula:.3f}   library {library:.3f}")
    ax.plot(shares, distance, "o-", markevery=[distance.argmin()], label=f"old weights {old}")
ax.set(xlabel="newcomer's weight", ylabel="relative entropy to equal weights")
ax.legend()
plt.show()

# %%
# The exponential of the entropy counts the hypotheses still in the running, and the newcomer gets
# the share of one more. Against *fair* alone, that is a half.
#
# The prior, by hand
# ------------------
# The newcomer's own prior is uniform. Proposition 3 *tilts* it by imaginary flips that fall as the
# old hypotheses forecast. Their number :math:`s` is the *strength*; the paper uses 1. *Fair*
# forecasts heads half the time, so the tilted prior is
#
# .. math:: \theta^{s/2} (1 - \theta)^{s/2} \propto \text{Beta}(1 + s/2,\ 1 + s/2).
#
# From here on it is Bayes' rule. The newcomer is scored only on the later flips: the early ones
# gave us the idea, and do not also get to confirm it.

strength = 8
a = b = 1 + strength / 2
count, heads = np.arange(1, len(later) + 1), later.cumsum()
log_bent = special.betaln(a + heads, b + count - heads) - special.betaln(a, b)
by_hand = pd.Series(special.expit(log_bent - count * np.log(0.5)), len(early) + count)

# %%
# The same, by the library
# ------------------------
# A hypothesis is an ordinary PyMC model. The library knows nothing of Beta functions: it tilts and
# integrates numerically, as it would for any model.

with pm.Model() as fair:
    pm.Bernoulli("heads", 0.5, observed=early)

with pm.Model() as bent:
    pm.Bernoulli("heads", pm.Beta("theta", 1, 1), observed=early)

ensemble = nh.Ensemble({"fair": fair}, random_seed=1)
ensemble.add("bent", bent, strength=strength)
print(ensemble)

# %%
# We keep the tilted prior's draws, then feed in the later flips, ten at a time.

tilted = ensemble["bent"].idata.prior["theta"].to_numpy().ravel()
for batch in later.reshape(-1, 10):
    ensemble.update({"heads": batch})
by_library = ensemble.history.query("hypothesis == 'bent'").set_index("rows")["weight"]
print(f"Largest difference in weight: {(by_library - by_hand).abs().max():.3f}")

theta = np.linspace(0, 1, 200)
fig, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.plot(theta, stats.beta(a, b).pdf(theta), "k", label="by hand")
left.hist(tilted, 30, density=True, alpha=0.5, label="library")
left.axhline(1, color="grey", linestyle=":", label="untilted")
left.set(xlabel="chance of heads", ylabel="density", title="Tilted prior of bent")
right.plot(by_hand, "k", linewidth=0.8, label="by hand")
right.plot(by_library, "o", label="library")
right.set(xlabel="flips seen", ylim=(0, 1.05), title="Weight of bent")
left.legend()
right.legend()
plt.show()

# %%
# The two agree. The half that *bent* was given is no verdict: any newcomer would have had it. It
# even slips while the flips run close to even, and earns the rest only as the heads pile up.
#
# Exercises
# ---------
# 1. Make the coin fair. Does *bent* lose its weight as fast as it gained it here?
# 2. Set ``strength = 1000``. Why does the weight now move so slowly?
