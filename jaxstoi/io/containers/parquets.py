"""Parquet files with audio in their cells. Each column of each row group is one stream."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxstoi.engine.audio import Audio
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.containers.members import Index, MemberLocation, validate_member_size

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_BATCH_BYTES = 2**20


def require_pyarrow() -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise ModuleNotFoundError("Parquet needs pyarrow: install it, or jaxstoi's `parquet` extra")


@contextlib.contextmanager
def open_parquet(path: str) -> Iterator["pq.ParquetFile"]:
    """Open the local file `path`, to be read a page at a time. Damage is raised as `OSError`."""
    require_pyarrow()
    import pyarrow.parquet

    options = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with (
            pyarrow.OSFile(path.encode(errors="surrogateescape")) as source,
            pyarrow.parquet.ParquetFile(source, **options) as file,
        ):
            yield file
    except pyarrow.ArrowException as error:
        raise OSError(str(error)) from error


def get_column_chunks(
    row_group: "pq.RowGroupMetaData", column: str
) -> list["pq.ColumnChunkMetaData"]:
    """Return the metadata of the leaves of `column` in `row_group`."""
    chunks = map(row_group.column, range(row_group.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(f"{column}.")]


def get_mean_cell_size(row_group: "pq.RowGroupMetaData", column: str) -> int:
    """Return the mean size in bytes of the uncompressed cells of `column` in `row_group`."""
    total = sum(chunk.total_uncompressed_size for chunk in get_column_chunks(row_group, column))
    return total // max(row_group.num_rows, 1)


def iterate_batches(file: "pq.ParquetFile", group_index: int, column: str) -> Iterator["pa.Array"]:
    """Yield `column` of the row group `group_index` in `file`, a few cells at a time."""
    cell_size = get_mean_cell_size(file.metadata.row_group(group_index), column)
    row_count = min(1 + _BATCH_BYTES // (1 + cell_size), 256)
    for batch in file.iter_batches(row_count, [group_index], [column], use_threads=False):
        yield batch.column(0)


def is_binary(data_type: "pa.DataType") -> bool:
    return str(data_type) in ("binary", "large_binary", "binary_view")


def may_hold_audio(data_type: "pa.DataType") -> bool:
    """Return whether `data_type` holds a file's bytes, or samples with their rate."""
    fields = {data_type.field(index).name for index in range(data_type.num_fields)}
    return is_binary(data_type) or "bytes" in fields or fields >= {"array", "sampling_rate"}


def scan_members(index: Index) -> None:
    with open_parquet(index.path) as file:
        for column in (field.name for field in file.schema_arrow if may_hold_audio(field.type)):
            first_row = 0
            for group_index in range(file.num_row_groups):
                row_group = file.metadata.row_group(group_index)
                stream, size = (group_index, column), get_mean_cell_size(row_group, column)
                for row in range(row_group.num_rows):
                    index.locations[f"{column}/{first_row + row}"] = MemberLocation(
                        stream, row, size
                    )
                first_row += row_group.num_rows


def _read_cell(cell: "pa.Scalar") -> bytes | Audio | AudioError:
    try:
        if cell.is_valid and not is_binary(cell.type):
            if "bytes" not in cell and cell["array"].is_valid:
                array = cell["array"].values
                is_nested = array.type.num_fields
                samples = array.to_pylist() if is_nested else array.to_numpy(zero_copy_only=False)
                return Audio.from_untrusted(samples, cell["sampling_rate"].as_py())
            cell = cell["bytes" if "bytes" in cell else "array"]
        if not cell.is_valid:
            return AudioError(ErrorCode.MISSING, "is missing: its cell is empty")
        validate_member_size(cell.as_buffer().size)
    except AudioError as error:
        return error
    return cell.as_py()


def read_members(
    path: str, locations: Sequence[MemberLocation]
) -> Iterator[bytes | Audio | AudioError]:
    with open_parquet(path) as file:
        batches, first_row, cells = iterate_batches(file, *locations[0].stream), 0, ()
        for location in locations:
            while location.offset >= first_row + len(cells):
                first_row, cells = first_row + len(cells), next(batches, ())
                if not len(cells):
                    raise EOFError("a row group is cut short")
            yield _read_cell(cells[location.offset - first_row])
