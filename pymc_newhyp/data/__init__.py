"""Rows: as users pass them, as the ensemble keeps them, and the guard between the two."""
