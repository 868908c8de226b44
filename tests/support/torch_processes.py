"""One of two training processes, which `test_torch.py` starts. It saves what it has computed."""

import os
import sys
from pathlib import Path

import torch

from jaxstoi.engine.runtime import is_jax_initialized
from jaxstoi.torch import Loss, Metric

rank, directory = int(sys.argv[1]), Path(sys.argv[2])
loss, metric = Loss("si_sdr", 16000), Metric("si_sdr", 16000)
assert not is_jax_initialized()  # so a trainer may still fork
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
torch.distributed.init_process_group(
    "gloo", (directory / "store").as_uri(), world_size=2, rank=rank
)
model, clean, noisy = torch.load(directory / "job.pt", weights_only=False)
shard = slice(2 * rank, 2 * rank + 2)
parallel = torch.nn.parallel.DistributedDataParallel(model)
loss(parallel(noisy[shard]), clean[shard]).backward()

# These workers are forked after JAX has run. The processes get one item and three.
items = torch.utils.data.TensorDataset(*(s[1:] if rank else s[:1] for s in (noisy, clean)))
for batch in torch.utils.data.DataLoader(items, 2, num_workers=1, multiprocessing_context="fork"):
    metric.update(*batch)
torch.save((model.weight.grad, metric.compute()), directory / f"{rank}.pt")
del parallel
torch.distributed.destroy_process_group()
