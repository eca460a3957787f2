# A NaN is written into a weight.
faults: [nan_weight]
