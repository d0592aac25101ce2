"""Compiles and launches what is in csrc/. Tensors that arrive here are checked, contiguous and on one GPU."""
