# After DeepSeek-V3: narrow experts beside a shared one, sigmoid scores, and a bias in place of a balance loss.
num_experts: 16
top_k: 4
granularity: 2
shared_fraction: 0.25
router: sigmoid
balance: bias
z_loss_coef: 0.0
