"""Where each worker runs and what its place in the job is: the affinity and topology hooks."""
