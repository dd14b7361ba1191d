"""PyMC models whose log evidence is known without this package.

Every ``log_evidence(rows)`` uses NumPy and SciPy alone, and holds to 0.005 for any leading rows.
"""

from . import conjugate, constrained, hierarchical, multimodal, smooth
from .case import Case
from .conjugate import ConjugateRegression
from .hierarchical import random_intercepts

CASES: dict[str, Case] = {
    **conjugate.CASES,
    **smooth.CASES,
    **hierarchical.CASES,
    **multimodal.CASES,
    **constrained.CASES,
}

__all__ = ["CASES", "Case", "ConjugateRegression", "random_intercepts"]
