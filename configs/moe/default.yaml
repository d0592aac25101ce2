# Eight copies of each MLP, top-2, dropless: MoEConfig's defaults.
num_experts: 8
top_k: 2
