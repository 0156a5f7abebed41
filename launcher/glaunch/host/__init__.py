"""A machine's CPUs, memory nodes and devices. What reads a live one also runs in workers: see `worker`."""
