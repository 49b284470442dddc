#!/usr/bin/env bash
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue

# Trains on the first nodes, and generates with `replicas` vLLM servers on each of the last `generating` nodes.
# The servers of a node share its GPUs equally, so lower `replicas` for a model that needs several GPUs.
# Five minutes before the time limit, the run saves a checkpoint and stops. When the job is requeued or
# submitted again, it resumes from that checkpoint, even on other nodes.
# Submit it from a shared file system, with padless and vllm on PATH.
# Anyone who can reach the servers' ports can change their weights: use a network that you trust.
set -euo pipefail
generating=1 replicas=8 port=8000
run=(grpo experiment=gsm8k_gspo engine=vllm engine.max_staleness=1 checkpoint.resume=auto)

machines=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
training=$((${#machines[@]} - generating))
if ((training < 1)); then echo "The job needs more than $generating machines." >&2; exit 1; fi
trainers=("${machines[@]:0:training}") servers=("${machines[@]:training}")
urls=()
for server in "${servers[@]}"; do
  for ((n = 0; n < replicas; n++)); do urls+=("http://$server:$((port + n))"); done
done
commas() { local IFS=,; echo "$*"; }
run+=("engine.url=[$(commas "${urls[@]}")]")

# A server that fails is restarted up to three times, and the run then sends it the current weights.
srun --nodes="$generating" --ntasks="$generating" --nodelist="$(commas "${servers[@]}")" \
  --output="slurm-%j-vllm-%N.out" --open-mode=append \
  bash -c 'for _ in 1 2 3 4; do padless serve --host "$SLURMD_NODENAME" "$@" && break; done' serve "${run[@]}" &
trap 'kill $! 2>/dev/null || true' EXIT  # stop the servers when training ends

srun --nodes="$training" --ntasks="$training" --nodelist="$(commas "${trainers[@]}")" --kill-on-bad-exit \
  ./launch.sh "${run[@]}"
