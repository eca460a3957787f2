"""A trial replays recent steps, to find a cause that lies before the symptom.

Each replay is a branch. The control is the branch that keeps the run's own LR and data.

`decide` is a pure function from the replays so far to the verdict, or to the next replay. It asks
three questions in turn: does the symptom return (controls.py), is it the data (stretches.py), and
is it the LR (rates.py)? run.py and branches.py run the replays.
"""
