"""The scenarios of the paper's section 4."""
