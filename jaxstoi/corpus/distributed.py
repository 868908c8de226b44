"""Several processes, on one host or many, that share a run through `jax.distributed`."""

import contextlib
import ctypes
import dataclasses
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxstoi.errors import format_option

_BARRIER_TIMEOUT_SECONDS = 14 * 24 * 3600  # for slower hosts; a dead one misses its heartbeat
_HEARTBEAT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Hosts:
    """This process's rank in a distributed run, for the argument `hosts` of `score` and `compare`.

    Under Slurm or Open MPI, each field that is None is read from the environment.

    Args:
        coordinator: The HOST:PORT at which process 0 listens.
        count: The number of processes.
        index: This process's index, from 0 to `count` - 1.

    Raises:
        ValueError: If `coordinator` has no port, or `index` is out of range.

    Example:
        >>> Hosts("node01:61440", count=4, index=0)
        Hosts(coordinator='node01:61440', count=4, index=0)
    """

    coordinator: str | None = None  # host:port of process 0
    count: int | None = None
    index: int | None = None

    def __post_init__(self) -> None:
        if self.coordinator is not None and not self.coordinator.rpartition(":")[2].isdigit():
            raise ValueError(f"the coordinator must be HOST:PORT; got {self.coordinator!r}")
        if self.count is not None and not 0 <= (self.index or 0) < self.count:
            option = format_option("index", "--process-id")
            raise ValueError(f"{option} must be from 0 to {self.count - 1}; got {self.index}")


def _count_cuda_devices() -> int | None:
    """Return the number of visible GPUs without starting JAX, or None if CUDA has no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return None if status else count.value


class ProcessRank(NamedTuple):
    """What a launcher's environment variables say of this process."""

    size: int  # the number of processes
    rank: int
    local_size: int  # the same on this host
    local_rank: int
    first_host: str | None  # where process 0 runs, if that is known
    job: str
    max_local_size: int = 1  # over all hosts, if the launcher says

    @property
    def coordinator(self) -> str | None:
        """The port differs by job, and lies above Linux's ephemeral ports."""
        host = "127.0.0.1" if self.local_size == self.size else self.first_host
        return host and f"{host}:{61440 + zlib.crc32(self.job.encode()) % 4096}"

    def get_device_ids(self) -> list[int] | None:
        """Return this process's share of the GPUs that it sees, or None to leave it to JAX.

        Shares are equal, as JAX's collectives require, so some GPUs may stay idle.
        """
        is_bound = "gpu" in os.getenv("SLURM_TRES_PER_TASK", "") or os.getenv("SLURM_GPUS_PER_TASK")
        share_count = max(self.local_size, self.max_local_size)
        if share_count == 1 or is_bound or os.getenv("JAX_LOCAL_DEVICE_IDS"):
            return None
        visible = os.getenv("CUDA_VISIBLE_DEVICES")
        count = _count_cuda_devices() or (len(visible.split(",")) if visible else share_count)
        device_ids = range(self.local_rank % count, count, share_count)
        return list(device_ids[: max(1, count // share_count)])


def detect_rank() -> ProcessRank | None:
    """Read the variables of Open MPI, or else of Slurm, under which `mpirun` may itself run."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        names = ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
        size, rank, local_size, local_rank = (
            int(os.environ[f"OMPI_COMM_WORLD_{n}"]) for n in names
        )
        uri = os.getenv("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112 - only Open MPI 4 has it
        host = next(iter(re.findall(r"tcp://([^,:]+)", uri)), None)
        return ProcessRank(
            size, rank, local_size, local_rank, host, os.getenv("PMIX_NAMESPACE", uri)
        )
    if "SLURM_STEP_NODELIST" not in os.environ:
        return None
    names = ("NTASKS", "PROCID", "LOCALID", "NODEID")
    size, rank, local_rank, node = (int(os.getenv(f"SLURM_{name}", "0")) for name in names)
    # Tasks are listed as in "2(x3),1", and hosts as in "node[07-09,12],other".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.getenv("SLURM_STEP_TASKS_PER_NODE", ""))
    sizes = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    hosts = re.sub(r"\[(\d+)[^]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
    local_size = sizes[node] if sizes else size // int(os.getenv("SLURM_STEP_NUM_NODES", size))
    job = f"{os.getenv('SLURM_JOB_ID')}.{os.getenv('SLURM_STEP_ID')}"
    return ProcessRank(
        size, rank, local_size, local_rank, hosts.split(",")[0], job, max(sizes, default=1)
    )


@contextlib.contextmanager
def initialize_distributed(hosts: Hosts | None) -> Iterator[tuple[int, int]]:
    """Join the processes of `hosts`, and yield this one's index and their count.

    Entry and exit wait for all of them. If `hosts` is None, there is only this process.
    """
    if hosts is None:
        yield 0, 1
        return
    import jax  # the command imports this module before it chooses JAX's platform

    rank = detect_rank()
    detected = (rank.coordinator, rank.size, rank.rank) if rank else (None, None, None)
    explicit = hosts.coordinator or os.getenv("JAX_COORDINATOR_ADDRESS"), hosts.count, hosts.index
    values: list[Any] = [b if a is None else a for a, b in zip(explicit, detected, strict=True)]
    if None in values and rank:
        option = format_option("Hosts('HOST:PORT')", "--coordinator HOST:PORT")
        raise ValueError(f"this launcher does not say where process 0 runs: give {option}")
    if None in values:
        flags = "--coordinator, --num-processes and --process-id"
        option = format_option("Hosts(coordinator, count, index)", flags)
        raise ValueError(f"outside Slurm and Open MPI, a distributed run needs {option}")
    address, count, index = values
    # Otherwise JAX swallows the SIGTERM with which a scheduler cancels a job.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        count,
        index,
        local_device_ids=rank and rank.get_device_ids(),
        cluster_detection_method="deactivate",
        coordinator_bind_address=os.getenv("JAX_COORDINATOR_BIND_ADDRESS") or address,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        # Only a process that has failed waits for this, and the others then stop.
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    yield jax.process_index(), jax.process_count()
    wait_for_all("finished")
    jax.distributed.shutdown()


def wait_for_all(name: str) -> None:
    """Wait at the barrier `name` for every host. JAX's own barrier times out on a slow one."""
    import jax

    if jax.distributed.is_initialized() and jax.process_count() > 1:
        import orbax.checkpoint as ocp

        wait = ocp.multihost.get_barrier_sync_fn()
        wait(key=f"jaxstoi {name}", timeout_ms=1000 * _BARRIER_TIMEOUT_SECONDS)


def is_first_host(hosts: Hosts | None) -> bool:
    """Return whether this is process 0 of `hosts`, which reports on the finished run."""
    import jax

    return hosts is None or jax.process_index() == 0
