"""Read a PyMC model into a prior and a likelihood of any rows."""
