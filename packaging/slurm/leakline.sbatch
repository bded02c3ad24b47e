#!/usr/bin/env bash
# sbatch --nodes 4 leakline.sbatch torchrun ... train.py
#
# Traces a command on each node, and gives one report. It needs no root and no daemon, only a shared folder.
#SBATCH --ntasks-per-node=1

folder=leakline-$SLURM_JOB_ID
mkdir -p "$folder"
srun leakline run --quiet --output "$folder/%h-%p.leakline" -- "$@"
status=$?
leakline report "$folder"/*.leakline
exit "$status"
