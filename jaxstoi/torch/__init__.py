"""The measures for PyTorch: `Loss` to train through them, and `Metric` to log them."""

import warnings

import lazy_loader

from jaxstoi.engine.runtime import disable_gpu_preallocation

disable_gpu_preallocation()
# JAX warns whenever a DataLoader forks, which matters only if its workers use JAX. A worker that
# calls a jaxstoi measure raises a separate error.
warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning, "multiprocessing")

# Lazy, so that `Loss` does not import torchmetrics.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
