"""Each kernel beside its floor and its peers. A module's `run` gives rows of the table."""
