# Eight GPUs in one machine; for another number, add --num_processes.
# On its own this is DDP. With expert_parallel_size, hf_moe shards the model, so no FSDP settings belong here.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
