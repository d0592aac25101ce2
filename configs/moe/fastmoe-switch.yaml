# FastMoE's SwitchGate. Raw weights change a converted model's function.
num_experts: 8
top_k: 1
router: switch
normalize_top_k: false
jitter: 0.1
router_bias: true
capacity_factor: 1.2
eval_capacity_factor: 2.4
z_loss_coef: 0.0
