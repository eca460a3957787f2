"""The window lengths and thresholds that all of healing shares. Prefer these to a new constant."""

BRIEF_STEPS = 5  # One or two hard batches do not move the median of this many losses.
LEVEL_STEPS = 20  # The level of a loss is its median over this many steps.
TREND_STEPS = 50  # A gradual change is measured over this many steps.
RECENT_STEPS = 100  # What lies further back says little about the run as it is now.

REPEATS = 3  # What happens this often did not happen by chance.
MANY = 10  # This many cases make a pattern.

ROUNDING = 1e-3  # Two ways of computing the same number differ by less than this share.
FAR = 10.0  # Nothing that a program does on purpose makes a size this many times larger at once.
