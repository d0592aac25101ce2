# FastMoE's NoisyGate: learned noise, and a loss on importance and load.
num_experts: 8
top_k: 2
router: noisy
z_loss_coef: 0.0
