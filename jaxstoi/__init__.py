"""Speech-intelligibility measures on JAX, with and without a clean reference."""

import sys

import lazy_loader

from jaxstoi.engine import runtime  # noqa: F401 - it must see every fork from now on

if "jax" in sys.modules:
    # Its contexts add to the key of every `jit` cache. If they were created on first use,
    # inside a caller's trace, that function would be compiled twice.
    from jaxstoi.dsp.numerics import precision as _precision  # noqa: F401

__version__ = "0.7.0"

# The public names are in __init__.pyi. They load on first use, so `jaxstoi --help` does not wait
# for JAX, nor `stoi` for pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
