#!/usr/bin/env bash
# Trains across as many time limits as the run needs, on as many nodes as it gets. With jaxhp on the PATH:
#
#     sbatch --nodes 4-8 launch/slurm.sbatch configs/gpt3-1.3b.yaml --data.train DATA --out RUN
#
# The arguments are those of `jaxhp train`, and RUN must be on a filesystem that all nodes see. Five minutes before
# the limit Slurm warns this script, the run saves, and the job is requeued. It is not requeued once the run has
# finished, failed or been cancelled. Each time it starts, the mesh's data axis becomes the largest that fits the
# nodes and the batch.
#
#SBATCH --job-name=jaxhp
#SBATCH --nodes=1-8
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

warned='' cancelled=''
trap 'warned=yes' USR1
trap 'cancelled=yes' TERM

# Load modules or activate an environment here, below the traps.

# How long the tasks get to save and exit. Keep it below the warning's 300 s.
save_seconds=${JAXHP_SAVE_SECONDS:-240}

if [[ " $* " != *" --out"[\ =]* ]]; then
    echo "error: give --out among the arguments, or each requeue would start a new run." >&2
    exit 2
fi

stop_tasks() {
    # srun passes the signal on. It is repeated, because a task that has not started yet misses it.
    for ((waited = 0; waited < save_seconds; waited += 5)); do
        kill -USR1 "$srun" || return
        sleep 5
    done
    kill -TERM "$srun" # still compiling, or stuck: the run will resume from its last checkpoint
}

tasks_per_node=${SLURM_TASKS_PER_NODE%%[!0-9]*} # of this allocation, from a list such as 8(x4)
devices_per_task=$((${SLURM_GPUS_ON_NODE:-0} / tasks_per_node))
((devices_per_task)) || devices_per_task=1
devices=$((SLURM_JOB_NUM_NODES * tasks_per_node * devices_per_task))
fitted=$(jaxhp fit "$@" --devices "$devices" --per-process "$devices_per_task") || exit
read -r mesh tasks <<<"$fitted"
echo "The mesh $mesh takes $((tasks * devices_per_task)) of the job's $devices devices."

# With GPUs, a JAX that cannot use them fails, and does not train on the CPU.
platform=()
[[ ${SLURM_GPUS_ON_NODE:-0} == 0 || $JAX_PLATFORMS ]] || platform=(--platform gpu)

srun --ntasks "$tasks" --ntasks-per-node "$tasks_per_node" --nodes $(((tasks + tasks_per_node - 1) / tasks_per_node)) \
    ${SLURM_GPUS_ON_NODE:+--gpus-per-node "$SLURM_GPUS_ON_NODE"} \
    jaxhp train "${platform[@]}" "$@" --mesh "$mesh" --distributed.auto \
    --distributed.local-devices "$devices_per_task" &
srun=$!

[[ $warned ]] || wait "$srun" # a signal ends the wait early
if [[ $warned ]]; then
    stop_tasks 2>/dev/null &
fi
while kill -0 "$srun" 2>/dev/null; do
    wait "$srun"
done
wait "$srun"
status=$?

# A status above 128 means that a signal ended the tasks: after a save, or in start-up with nothing to save.
if [[ $warned && ! $cancelled && $status -gt 128 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
