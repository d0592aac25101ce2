"""Launchers: which kernels of csrc/ an operation runs, and on what."""
