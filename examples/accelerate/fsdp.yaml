# Weights and optimizer state sharded over the GPUs of one machine. The embeddings and the head stay in the root unit,
# because they share the embedding matrix.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 8
num_machines: 1
mixed_precision: bf16
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
