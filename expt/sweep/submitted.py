"""SLURM jobs that earlier releases queued are pickles that name this function here."""

from expt.launch.sweep.submitted import run_submitted as run_submitted
