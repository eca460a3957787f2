# Some samples fail to load.
faults: [unreadable]
