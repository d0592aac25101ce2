# Mixtral's routing. Its loss is pooled over layers and is top_k times ours, so its 0.001 is 0.002 here.
num_experts: 8
top_k: 2
balance: pooled
load_balancing_coef: 0.002
z_loss_coef: 0.0
