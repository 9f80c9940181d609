"""From arguments to jobs, and from a job to its keys, configs, addresses and ports."""
