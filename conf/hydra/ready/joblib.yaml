# What hydra/launcher=joblib brings: a worker for each core, and each takes one job at a time.
n_jobs: -1
batch_size: 1
pre_dispatch: n_jobs
