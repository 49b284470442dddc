#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue

# Trains on two nodes, with one launcher per node. Five minutes before the time limit, the run saves a
# checkpoint and stops. When the job is requeued or submitted again, it resumes from that checkpoint.
# Submit it from a shared file system.
srun --kill-on-bad-exit ./launch.sh grpo experiment=gsm8k_gspo checkpoint.resume=auto
