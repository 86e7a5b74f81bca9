#!/bin/bash
# Submit this from the repository's root, with the virtual environment active. Arguments are Hydra overrides:
#   sbatch examples/slurm.sbatch model=llama_1b data.path=corpus/
#SBATCH --job-name=yafsdp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit, all ranks finish their step and save, and rank 0 requeues the job.
#SBATCH --signal=SIGUSR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its id, so it gets the same folder, and Lightning resumes from the checkpoint there.
srun python examples/train.py \
  hydra.run.dir="${OUTPUTS:-outputs}/slurm-$SLURM_JOB_ID" \
  trainer.num_nodes="$SLURM_NNODES" \
  trainer.devices="$SLURM_NTASKS_PER_NODE" \
  "$@"
