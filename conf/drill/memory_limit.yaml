# From some step on, only half a batch fits into memory.
faults: [memory_limit]
