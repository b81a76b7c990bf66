"""A rank's memory: its budget, the run that measures it, and sleep and wake."""
