# A square root meets zero, for one sample at one set of weights.
faults: [fragile_op]
