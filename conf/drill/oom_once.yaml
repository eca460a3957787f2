# The allocator fails once.
faults: [oom_once]
