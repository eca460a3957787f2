# One sample holds a value of a million.
faults: [outlier]
