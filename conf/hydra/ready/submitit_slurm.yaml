# What hydra/launcher=submitit_slurm brings. A job that is pre-empted or out of time is queued again, and resumes.
cpus_per_task: 2
mem_gb: 4
timeout_min: 60
max_num_timeout: 24
