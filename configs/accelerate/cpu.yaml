# Four CPU ranks over gloo, to try expert parallelism out. On a machine that has GPUs, give the run --use_cpu too.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # accelerate's name for "start several processes"; MULTI_CPU starts one, or needs MPI
num_processes: 4
use_cpu: true
