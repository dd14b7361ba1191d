"""Models, behind one interface. Only this folder touches PyTensor graphs or Bambi."""
