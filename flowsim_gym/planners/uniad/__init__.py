"""UniAD 2.0 as a `Planner`. This runs in a worker, on Python 3.8, beside UniAD's own code."""
