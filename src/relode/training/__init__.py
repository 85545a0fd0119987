"""Training under Lightning: tasks, their stages, and the files of a run."""
