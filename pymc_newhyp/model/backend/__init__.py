"""Run PyTensor graphs as NumPy calls, at many parameter values at once."""
