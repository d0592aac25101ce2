# Two machines with eight GPUs each. Both must see output_dir. On each, add the first one's address and its own number:
#   accelerate launch --config_file configs/accelerate/2nodes.yaml --main_process_ip HOST --machine_rank 0 ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
