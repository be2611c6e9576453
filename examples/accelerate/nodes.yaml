# Two machines of eight GPUs, with output_dir on a disk that both see. On each of them:
#   accelerate launch --config_file nodes.yaml --machine_rank N --main_process_ip FIRST_MACHINE -m hf_pcgmlm train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 16
num_machines: 2
main_process_port: 29500
rdzv_backend: static
mixed_precision: bf16
use_cpu: false
