# Three faults in one run.
faults: [nan_sample, nan_weight, memory_limit]
