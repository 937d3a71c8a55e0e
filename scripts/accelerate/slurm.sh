#!/bin/bash
# sbatch scripts/accelerate/slurm.sh --train_file uniref50.fasta.gz --model_size 650M --output_dir esm2-650M
# A requeued job runs the same command, which continues from the newest whole checkpoint.
# The output folder and the Hugging Face cache must be on a file system that all nodes share.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -eu

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500} WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# One task for each GPU, with no launcher in between: torchrun kills its workers 30 seconds after SIGTERM,
# which is too soon for a large save. To shard, add:
#   --fsdp --fsdp_config '{"state_dict_type": "SHARDED_STATE_DICT"}'
status=0
# shellcheck disable=SC2016
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python -m hf_lr_extras.esm "$@"' pretrain "$@" || status=$?
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
