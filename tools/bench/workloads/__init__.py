"""What the rows of the table measure. `bench.workload` says how a workload is written."""
