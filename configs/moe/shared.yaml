# Half of each MLP stays dense, and every token uses it. The other half becomes eight experts.
num_experts: 8
top_k: 2
shared_fraction: 0.5
