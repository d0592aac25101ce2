# fairscale's Top2Gate. Its l_aux is this balance loss over num_experts squared.
num_experts: 8
top_k: 2
router: gshard
capacity_factor: 1.0
z_loss_coef: 0.0
