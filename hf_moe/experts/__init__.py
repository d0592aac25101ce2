"""Our kernels under other libraries' modules: Transformers' experts, and PEFT's adapters on them."""
