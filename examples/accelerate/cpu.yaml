# Two CPU processes on one machine, without MPI.
# accelerate starts several local processes only for its MULTI_GPU type. `pcgmlm train` finds no GPU and uses gloo;
# a script of your own, or a machine that has a GPU, needs use_cpu.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
main_process_ip: 127.0.0.1
mixed_precision: "no"
use_cpu: false
