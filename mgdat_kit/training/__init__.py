"""Training support: the task, sampler, initialization, resume, run directory and summary."""
