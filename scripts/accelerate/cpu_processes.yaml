# Several processes on one machine without a GPU. Accelerate starts them only under MULTI_GPU; they then join over gloo.
# Your own script has to set use_cpu=True; the pretraining command does so itself.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
main_process_ip: 127.0.0.1
