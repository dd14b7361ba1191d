"""One hypothesis of an ensemble, as its user sees it."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.reporting import trees


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisView:
    """What ``ensemble[name]`` returns: that hypothesis as it stood then."""

    _member: Member
    _state: State

    @property
    def model(self) -> pm.Model:
        """The model with the rows it was given. A newcomer's has its tilt, as a Potential.

        A function's is its model of the rows so far.
        """
        reader, posterior = self._member.reader, self._member.posterior
        tilt = posterior.tilt
        if reader.function and not reader.function.anchored:
            return reader.function.pymc_model
        if reader.function:
            pymc_model = reader.function.reading.holding(
                posterior.store.rows if posterior.store.count else reader.model.held
            )
            reader = replace(reader, pymc_model=pymc_model)
        if not tilt.changes_prior:
            return reader.pymc_model
        log_factors = np.log(tilt.shares) - posterior.log_normalisers
        return reader.model.tilted(reader.pymc_model, tilt.components, log_factors)

    @property
    def idata(self) -> xr.DataTree:
        """Its draws, for ArviZ.

        Until a newcomer has been scored it has a `prior` group, and a `posterior` only if it has
        inherited the old rows with all its inputs.
        """
        return trees.idata(self._state, self._member)

    @property
    def strength(self) -> pd.Series:
        """The probability of each component of its prior, by the rows that it counts for.

        Those are the rows inherited plus the strength of the tilt. At 0 is the model's own prior.
        """
        posterior = self._member.posterior
        strengths = pd.Index(posterior.tilt.rows, name="strength")
        return pd.Series(posterior.shares.copy(), strengths, name="probability")

    @property
    def diagnostics(self) -> pd.Series:
        """How its latest fit was made, and how good it is; of a newcomer, its likeliest part's.

        `route` is the route of the last step, `reason` why that was chosen, and `drawn_by` the
        route that made the working draws. Their `effective_size` is that of their weights, so it
        leaves out the autocorrelation of MCMC, which `log_score_se` counts. `modes` is how many
        smooth peaks the last search found, and `multimodal` whether several may matter.
        """
        member, posterior = self._member, self._member.posterior
        if member.ruled_out:
            raise NewhypError(f"Hypothesis {member.name!r} has no fit. {member.ruled_out}")
        fit = posterior.fits[leading := int(posterior.shares.argmax())]
        assert fit
        facts = {name: str(getattr(fit, name)) for name in ("route", "reason", "drawn_by")} | {
            "strength": posterior.tilt.rows[leading],
            "parameters": fit.points.shape[1],
            "draws": len(fit.points),
            "effective_size": round(fit.effective_size),
            "log_score_se": posterior.log_score_se,
            "modes": fit.modes,
            "multimodal": fit.multimodal,
        }
        return pd.Series(facts, name=member.name, dtype=object)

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
