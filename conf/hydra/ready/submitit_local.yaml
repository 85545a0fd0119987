# What hydra/launcher=submitit_local brings. It starts every job at once, so each has one thread.
cpus_per_task: 1
timeout_min: 1440
