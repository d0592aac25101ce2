# The size and cost of the default, in experts a quarter as wide.
num_experts: 32
top_k: 8
granularity: 4
