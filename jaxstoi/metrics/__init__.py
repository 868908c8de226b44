"""The metrics. Each is one module or directory, with an entry in `registry`."""
