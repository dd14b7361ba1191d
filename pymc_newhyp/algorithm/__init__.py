"""Algorithm 1. Each step takes a state and returns the next."""
