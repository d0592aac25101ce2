"""The settings of `hf-moe train`, and the runner that follows them."""
