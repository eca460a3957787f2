# Some samples hold a NaN.
faults: [nan_sample]
