"""The order in which recordings are read, and how they are shared among hosts and threads."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.engine.processes import count_cores
from jaxstoi.io import addresses
from jaxstoi.io.containers.members import Member

_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 8, 256
_MAX_PARTS_PER_THREAD = 4  # of one stream; but one if skipping audio means inflating it


def select_host_share(
    table: RecordingTable, indices: np.ndarray, host: int, host_count: int
) -> np.ndarray:
    """Return the `indices` for `host`. Hosts take whole shards in turn if there are enough.

    Otherwise they take recordings, and those that share a reference go to one host.
    """
    if host_count == 1:
        return indices
    units = indices // table.recordings_per_reference
    if not table.in_memory:
        leaders = table.degraded[units * table.recordings_per_reference]
        files = [addresses.parse_address(address)[:2] for address in leaders]
        shards = dict.fromkeys(path for path, member in files if member is not None)
        if len(shards) >= host_count:
            by_shard = {path: -1 - index for index, path in enumerate(shards)}
            units = np.array([by_shard.get(p, n) for (p, _), n in zip(files, units, strict=True)])
    return indices[np.unique(units, return_inverse=True)[1] % host_count == host]


def _sort_for_reading(table: RecordingTable, indices: np.ndarray) -> Sequence[np.ndarray]:
    """Return `indices` in the order that decodes least, their runs, and which runs are streams.

    A run is in one stream of a shard, or is the segments of one recording. Its label rises.
    """
    has_window, runs = table.has_window, dict[object, int]()
    leaders = indices - indices % table.recordings_per_reference
    all_addresses = itertools.chain(table.degraded, table.reference)
    has_segments = (has_window & ~table.may_be_whole).any()
    if table.in_memory or not (has_segments or any(":" in path for path in all_addresses)):
        return indices, leaders, np.zeros(len(indices), bool)
    keys = np.zeros((4, len(indices)), int)
    for position, leader in enumerate(leaders.tolist()):
        run, offset = leader, 0
        # The reference takes precedence.
        for ref in map(table.locate, (table.degraded[leader], table.reference[leader])):
            source = ref.source
            if isinstance(source, Member) and source.location.stream:
                run, offset = (source.path, source.location.stream), source.location.offset
            elif run == leader and (ref.span or has_window[leader]):
                run, offset = source, ref.channel or 0
        keys[:, position] = runs.setdefault(run, len(runs)), offset, position, type(run) is tuple
    order = np.lexsort(keys[::-1])
    return indices[order], keys[0, order], keys[3, order]


def split_into_groups(
    table: RecordingTable, indices: np.ndarray, thread_count: int
) -> list[np.ndarray]:
    """Return `indices` as tasks for one thread each, which shrink so that all finish together.

    Each part of a stream is read from its beginning, and each part of a short recording decodes all
    of it. So a run is cut into few parts.
    """
    if len(indices) == 1:
        return [indices]
    indices, runs, is_stream = _sort_for_reading(table, indices)
    share, groups, start = -(-len(indices) // count_cores()), [], 0
    min_size = min(share, max(_MIN_GROUP_SIZE, min(share // 8, _MAX_GROUP_SIZE // 4)))
    is_compressed = any(map(addresses.is_compressed_tar, table.indexes))
    part_count = thread_count if is_compressed else _MAX_PARTS_PER_THREAD * thread_count
    unit_size = table.recordings_per_reference
    while remaining_count := len(indices) - start:
        target_size = max(min_size, remaining_count // (2 * thread_count))
        last = start + min(remaining_count, target_size, _MAX_GROUP_SIZE) - 1
        run_start, run_stop = (int(runs.searchsorted(runs[last], s)) for s in ("left", "right"))
        part_size = -(-(run_stop - run_start) // part_count) if is_stream[last] else _MAX_GROUP_SIZE
        stop = min(run_stop, max(start + target_size, max(start, run_start) + part_size))
        units = indices[stop - 1 : stop + unit_size] // unit_size
        stop += int((units[1:] == units[0]).sum())
        groups.append(indices[start:stop])
        start = stop
    return groups
