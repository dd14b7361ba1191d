"""One hypothesis of an ensemble, as its user sees it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_newhyp.models.tilted import with_tilt
from pymc_newhyp.reporting import trees
from pymc_newhyp.state import Member, State


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisView:
    """What ``ensemble[name]`` returns: that hypothesis as it stood then."""

    _member: Member
    _state: State

    @property
    def model(self) -> pm.Model:
        """The model with the rows it was given. A newcomer's has its tilt, as a Potential."""
        bound, posterior = self._member.bound, self._member.posterior
        tilt = posterior.tilt
        if not tilt.blocks:
            return bound.model
        log_factors = np.log(tilt.shares) - posterior.log_normalisers
        return with_tilt(
            bound.model, bound.compiled.structure, tilt.blocks, tilt.strengths, log_factors
        )

    @property
    def idata(self) -> xr.DataTree:
        """Its draws, for ArviZ. Until it has been scored, a `prior` group and no `posterior`."""
        return trees.idata(self._state, self._member)

    @property
    def strength(self) -> pd.Series:
        """The probability of each strength of its tilt. Strength 0 is no tilt."""
        posterior = self._member.posterior
        strengths = pd.Index(posterior.tilt.strengths, name="strength")
        return pd.Series(posterior.shares.copy(), strengths, name="probability")

    @property
    def rows_scored(self) -> int:
        """How many rows it has been scored on."""
        return self._member.posterior.rows_scored

    @property
    def log_score(self) -> float:
        """Its joint log predictive density of those rows; if it started here, its evidence."""
        return self._member.posterior.log_score

    @property
    def log_score_se(self) -> float:
        """The Monte Carlo standard error of `log_score`."""
        return self._member.posterior.log_score_se

    def __repr__(self) -> str:
        score = f"log score {self.log_score:.2f} on {self.rows_scored} rows"
        return f"<Hypothesis {self._member.name!r}: {score if self.rows_scored else 'not scored'}>"
