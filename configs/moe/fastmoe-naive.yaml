# FastMoE's NaiveGate: top-2 with a bias, and nothing to balance it.
num_experts: 8
top_k: 2
router_bias: true
balance: none
z_loss_coef: 0.0
