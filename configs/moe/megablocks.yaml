# MegaBlocks' MoE. Raw weights change a converted model's function.
num_experts: 8
top_k: 1
normalize_top_k: false
capacity_factor: 1.0
load_balancing_coef: 0.1
z_loss_coef: 0.0
