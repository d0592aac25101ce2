# Drop-Upcycling: half of each copy's neurons are redrawn. It starts from a higher loss, and suits long runs.
num_experts: 8
top_k: 2
init: drop
drop_fraction: 0.5
