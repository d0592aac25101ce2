"""Plots, the routing report and model cards. Plain figures go in, and nothing here knows a model."""
