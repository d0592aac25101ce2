# Eight deltas of rank 16 on each frozen MLP. Only they and the routers are trained.
num_experts: 8
top_k: 2
expert_rank: 16
