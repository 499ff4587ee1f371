"""The fleet on real PostgreSQL, a real Temporal server and worker processes: faults, paused runs and throughput."""
