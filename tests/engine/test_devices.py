"""Device selection, compiler options and JAX's initialisation. GPUs and launchers are mocked."""

import ctypes
import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxstoi.corpus import distributed
from jaxstoi.engine import executables
from tests.conftest import ROOT
from tests.support import random_whisper


def get_initialize_arguments(monkeypatch, gpu_count, environment):
    """Return the keyword arguments passed to a mock of `jax.distributed.initialize`."""

    def write_count(pointer):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = gpu_count
        return 0

    driver = mock.Mock(cuInit=lambda flags: 0, cuDeviceGetCount=write_count)
    initialize = mock.Mock(side_effect=InterruptedError)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        patch.setattr(ctypes, "CDLL", lambda name: driver)
        patch.setattr(jax.config, "update", mock.Mock())
        patch.setattr(jax.distributed, "initialize", initialize)
        hosts = distributed.Hosts("127.0.0.1:29500")
        with pytest.raises(InterruptedError), distributed.initialize_distributed(hosts):
            pass
    assert initialize.call_args.kwargs["cluster_detection_method"] == "deactivate"
    return initialize.call_args.kwargs


def make_mpi_environment(size, rank):
    values = {"SIZE": size, "RANK": rank, "LOCAL_SIZE": size, "LOCAL_RANK": rank}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("gpu_count", "variables", "expected"),
    [
        (8, {}, [[0, 2, 4, 6], [1, 3, 5, 7]]),
        (1, {}, [[0], [0], [0], [0]]),
        (4, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [[0], [1], [2]]),
        (2, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [[0], [1], [0]]),
        (4, {"JAX_LOCAL_DEVICE_IDS": "3"}, [None, None]),
    ],
)
def test_ranks_get_equal_shares_of_existing_gpus(monkeypatch, gpu_count, variables, expected):
    for rank, device_ids in enumerate(expected):
        environment = make_mpi_environment(len(expected), rank) | variables
        arguments = get_initialize_arguments(monkeypatch, gpu_count, environment)
        assert arguments["local_device_ids"] == device_ids


def test_shares_are_equal_on_hosts_with_different_task_counts(monkeypatch):
    job = {"SLURM_NTASKS": "3", "SLURM_STEP_NODELIST": "localhost"}
    job["SLURM_STEP_TASKS_PER_NODE"] = "2,1"
    for node_index, local_rank, expected in [(0, 0, [0, 2]), (0, 1, [1, 3]), (1, 0, [0, 2])]:
        environment = job | {"SLURM_NODEID": str(node_index), "SLURM_LOCALID": str(local_rank)}
        assert get_initialize_arguments(monkeypatch, 4, environment)["local_device_ids"] == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "127.0.0.1:29500"),
        ({"JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:29501"}, "127.0.0.1:29501"),
    ],
)
def test_bind_address_follows_its_variable(monkeypatch, variables, expected):
    arguments = get_initialize_arguments(monkeypatch, 1, make_mpi_environment(1, 0) | variables)
    assert arguments["coordinator_bind_address"] == expected


def test_only_an_unknown_compiler_option_is_dropped(monkeypatch, request):
    known_options = dict(executables._CPU_OPTIONS)
    monkeypatch.setitem(executables._CPU_OPTIONS, "xla_cpu_removed_option", False)
    executables._find_supported_cpu_options.cache_clear()
    request.addfinalizer(executables._find_supported_cpu_options.cache_clear)
    double = executables.cached_jit()(lambda x: 2 * x)
    assert [double(np.float32(x)) for x in (3, 4)] == [6, 8]
    assert executables._find_supported_cpu_options() == known_options


def test_no_module_uses_private_jax_modules():
    assert [path for path in ROOT.glob("jaxstoi/**/*.py") if b"jax._src" in path.read_bytes()] == []


def test_model_loading_and_batch_limits_with_two_devices(tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    script = ROOT / "tests" / "support" / "two_devices.py"
    command = [sys.executable, script, random_whisper.save_model(tmp_path / "whisper")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
