"""Everything that touches PyTensor graphs or Bambi. The layers above see only arrays."""
