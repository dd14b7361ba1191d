"""ArviZ trees, tables, plots and the HTML report."""
