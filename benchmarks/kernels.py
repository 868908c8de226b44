"""Kernel launches and memory traffic of the programs that XLA compiles for an H100.

It needs JAX's CUDA packages, but no GPU. A kernel's traffic is counted as the size of its operands
and results. These are counts, and not timings.
"""

import math
import re

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.measures import FUNCTIONS

_ITEM_COUNT, _SECONDS, _RATE = 256, 4, 16_000
_H100 = """
platform_name: "CUDA"  device_description_str: "H100"  dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  memory_bandwidth: 3350000000000  device_memory_size: 80000000000
}"""
# Autotuning needs a GPU, so cuBLAS computes all matrix products.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_ITEM_BYTES = {"pred": 1, "c64": 8, "s8": 0}  # s8 is cuBLAS's workspace
_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")


def _count_bytes(shapes: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * _ITEM_BYTES.get(dtype, 4)
        for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", shapes)
    )


def count_kernel_costs(program: str, name: str) -> np.ndarray:
    """Return the launch, byte and loop counts of computation `name` in the HLO text `program`."""
    body = program.partition(f"%{name} (")[2].partition("\n}")[0]
    sizes, totals = {}, np.zeros(3, int)
    for result, shapes, opcode, operands, attributes in _INSTRUCTION.findall(body):
        sizes[result] = _count_bytes(shapes)
        if opcode == "while":
            body_name, trip_count = re.findall(r'body=%([\w.-]+).*"n":"(\d+)"', attributes)[0]
            totals += int(trip_count) * count_kernel_costs(program, body_name) + (0, 0, 1)
        elif opcode in ("fusion", "custom-call", "fft", "copy"):
            read_bytes = sum(sizes[operand] for operand in set(re.findall(r"%([\w.-]+)", operands)))
            totals += (1, read_bytes + sizes[result], 0)
    return totals


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # loads the CUDA compiler
    (device,) = topologies.get_topology_desc(
        "", "cuda", target_config=_H100, topology="1x1x1"
    ).devices
    sharding = jax.sharding.make_single_device_sharding(device)
    signals = jax.ShapeDtypeStruct((_ITEM_COUNT, _SECONDS * _RATE), np.float32, sharding=sharding)
    print("| Program | Launches | MB for a second of audio | Loops |\n|---|--:|--:|--:|")
    for metric in ("stoi", "estoi", "ni_stoi"):

        def sum_scores(x: jax.Array, y: jax.Array, metric: str = metric) -> jax.Array:
            return FUNCTIONS[metric](x, y, _RATE).sum()

        for name, function in {
            metric: sum_scores,
            "with gradient": jax.value_and_grad(sum_scores, 1),
        }.items():
            program = jax.jit(function).lower(signals, signals).compile(_OPTIONS).as_text()
            launch_count, byte_count, loop_count = count_kernel_costs(
                program, re.findall(r"ENTRY %(\S+)", program)[0]
            )
            megabytes_per_second = byte_count / _ITEM_COUNT / _SECONDS / 1e6
            print(f"| {name} | {launch_count} | {megabytes_per_second:.1f} | {loop_count} |")


if __name__ == "__main__":
    main()
