# FastMoE's GShardGate: the second choice is kept at random.
num_experts: 8
top_k: 2
router: gshard
second_expert: random
router_bias: true
capacity_factor: 1.2
eval_capacity_factor: 2.4
z_loss_coef: 0.0
