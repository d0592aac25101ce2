"""Compiles kernels and launches them. Nothing here knows of experts."""
