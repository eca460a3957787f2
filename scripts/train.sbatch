#!/usr/bin/env bash
# A run that outlives Slurm's time limit:  sbatch scripts/train.sbatch recipe=vision data.train=...
#SBATCH --job-name=harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and so its folder. Every node must see that folder.
run_dir=${RUN_DIR:-runs/slurm/$SLURM_JOB_ID}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Shortly before the limit, stop the job's step. torchrun passes the signal on, and the run saves.
out_of_time=
trap 'out_of_time=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Some releases of Slurm do not pass the CPUs on to srun, and would leave the loaders one core.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${PROCESSES_PER_NODE:-gpu}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:${PORT:-29400}" \
    -m harness train "$@" hydra.run.dir="$run_dir" resume=auto &

wait $!
status=$?
if [[ $out_of_time ]]; then
    wait
    if grep -Eqs '"status": "(completed|healed)"' "$run_dir/summary.json"; then
        exit 0
    fi
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
