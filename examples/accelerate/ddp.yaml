# One process for each GPU of one machine.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
num_machines: 1
mixed_precision: bf16
use_cpu: false
