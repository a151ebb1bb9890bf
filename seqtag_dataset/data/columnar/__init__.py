"""Reading sentences and building rows column-wise, one Arrow table at a time."""
