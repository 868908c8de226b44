"""Selects the shapes of the rows in which a stream of utterances runs through the network."""

from collections.abc import Iterable, Iterator

from jaxstoi.engine.devices import Layout
from jaxstoi.metrics.avintell.config import NetworkConfig
from jaxstoi.metrics.avintell.packing import count_packed_frames, pack_rows
from jaxstoi.metrics.avintell.spectrogram import HOP, RATE
from jaxstoi.metrics.avintell.utterances import MAX_ROW_FRAMES

_ROW_LENGTHS = (128, 192, 256, 384, 512, 768, 1024, 1536, 1792, MAX_ROW_FRAMES)  # in frames
_POOL_FRAMES = 16 * MAX_ROW_FRAMES  # buffered before a row length is selected
_RECURRENCE_COST = 0.15  # the fixed cost of an LSTM step, in rows
_COMPILATION_PENALTY = 1.25  # multiplies the cost of a row length that is not compiled yet
_LARGE_JOB_FRAMES = 8 * MAX_ROW_FRAMES

# A large job takes several calls, which share shapes. For each config and chunk size in frames,
# this holds the rows per chunk of each row length.
_shared_row_counts: dict[tuple[NetworkConfig, int], dict[int, int]] = {}


def plan_chunks[T](
    sized_items: Iterable[tuple[int, T]],
    layout: Layout,
    config: NetworkConfig,
    reuse_shapes: bool = False,
) -> Iterator[tuple[list[list[T]], int]]:
    """Yield `(rows, row length in frames)` for `sized_items`, pairs of a frame count and an item.

    With `reuse_shapes`, a large job prefers the shapes that earlier calls have compiled.
    """
    row_lengths = (count_packed_frames(config, 0),) if config.fixed_length else _ROW_LENGTHS
    chunk_frames = (
        int(layout.max_chunk_seconds * RATE / HOP / 2) if layout.is_vectorized else MAX_ROW_FRAMES
    )
    row_counts = dict[int, int]()  # rows per chunk, by row length

    def count_chunk_rows(row_length: int, row_count: int) -> int:
        """Return the count already used for `row_length`, or for a small job a power of four."""
        power_of_four = 4 ** (((row_count - 1).bit_length() + 1) // 2)
        return row_counts.get(row_length) or min(max(1, chunk_frames // row_length), power_of_four)

    def estimate_cost(candidate: tuple[int, list[list[tuple[int, T]]]]) -> float:
        row_length, row_count = candidate[0], len(candidate[1])
        rows_per_chunk = count_chunk_rows(row_length, row_count)
        chunk_count = -(-row_count // rows_per_chunk)
        penalty = 1 if row_length in row_counts else _COMPILATION_PENALTY
        return chunk_count * row_length * (rows_per_chunk + _RECURRENCE_COST) * penalty

    def flush_pool(pool: list[tuple[int, T]], is_last: bool) -> Iterator[tuple[list[list[T]], int]]:
        """Yield chunks from `pool`. An incomplete chunk stays in `pool`, unless `is_last`."""
        nonlocal row_counts
        is_large = pooled_frames >= _LARGE_JOB_FRAMES
        if reuse_shapes and not row_counts and (layout.thread_count == 1 or is_large):
            row_counts = _shared_row_counts.setdefault((config, chunk_frames), row_counts)
        max_item_frames = max(size for size, _ in pool)
        lengths = [n for n in row_lengths if n >= max_item_frames]
        if reuse_shapes and not is_large:  # too few frames remain to amortise a compilation
            lengths = [n for n in lengths if n in row_counts] or lengths
        row_length, rows = min(((n, pack_rows(pool, n)) for n in lengths), key=estimate_cost)
        rows_per_chunk = row_counts[row_length] = count_chunk_rows(row_length, len(rows))
        flushed_count = len(rows) if is_last else len(rows) // rows_per_chunk * rows_per_chunk
        pool[:] = [sized_item for row in rows[flushed_count:] for sized_item in row]
        rows += [[]] * rows_per_chunk
        for start in range(0, flushed_count, rows_per_chunk):
            chunk = rows[start : start + rows_per_chunk]
            yield [[item for _, item in row] for row in chunk], row_length

    pool, pooled_frames = [], 0
    for sized_item in sized_items:
        pool.append(sized_item)
        pooled_frames += sized_item[0]
        if pooled_frames >= max(_POOL_FRAMES, 2 * chunk_frames):
            yield from flush_pool(pool, is_last=False)
            pooled_frames = sum(size for size, _ in pool)
    if pool:
        yield from flush_pool(pool, is_last=True)
