"""Type aliases for annotations. This module imports no JAX."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import jax

type PyTree = object  # nested containers of arrays, which the engine passes on without reading
type NumpyOrJaxArray = np.ndarray | jax.Array
