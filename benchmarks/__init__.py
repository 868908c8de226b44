"""Benchmarks. Run them from the repository's root: docs/performance.md has the commands."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave PyTorch some of the GPU
