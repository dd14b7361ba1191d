"""Translate a Bambi model into a PyMC model and a `prepare`."""
