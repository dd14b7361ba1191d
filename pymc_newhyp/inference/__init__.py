"""Arrays in, draws and evidence out."""
