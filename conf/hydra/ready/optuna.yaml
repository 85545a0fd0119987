# What hydra/sweeper=optuna brings. The study is kept in the sweep's folder unless storage names another place.
direction: null  # follows the metric: an accuracy or an IoU is maximised, anything else minimised
study_name: search
n_trials: 20
n_jobs: 1
