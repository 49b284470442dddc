#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue

# One launcher a machine. Five minutes before the time limit it saves a checkpoint and stops.
# The same command, requeued or submitted again, finds that checkpoint. Submit from a shared file system.
srun --kill-on-bad-exit ./launch.sh grpo experiment=gsm8k_gspo checkpoint.resume=auto
