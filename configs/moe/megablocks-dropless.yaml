# MegaBlocks' dMoE. Raw weights change a converted model's function.
num_experts: 8
top_k: 1
normalize_top_k: false
load_balancing_coef: 0.1
z_loss_coef: 0.0
