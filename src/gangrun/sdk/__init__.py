"""The Python API: `gangrun.Client` and `gangrun.Job`."""
