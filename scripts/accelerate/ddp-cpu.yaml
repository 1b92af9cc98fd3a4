# Two CPU processes on one machine. Accelerate's MULTI_CPU type expects mpirun, so this takes the torchrun
# launcher of MULTI_GPU; pass `--device cpu` to the script.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
