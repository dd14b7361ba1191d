"""The steps of Algorithm 1. Each takes a state and returns the next one."""
