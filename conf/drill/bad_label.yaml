# Some samples have an impossible label.
faults: [bad_label]
