"""Checkpoints that were quantized by compressed-tensors or by ModelOpt. Both store each linear layer on its own."""
