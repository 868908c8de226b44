"""Finding the audio files and the shards that a directory or a pattern stands for."""

import collections
import glob
import mimetypes
import os
import tarfile
from collections.abc import Iterator, Sequence

from jaxstoi.errors import format_option
from jaxstoi.io import addresses
from jaxstoi.io.addresses import get_suffix, join_path, remove_extension
from jaxstoi.io.containers.access import scan_container
from jaxstoi.io.manifests.parquet import is_parquet_manifest

MAX_SHARD_COUNT = 10**6  # that a brace pattern may stand for


def _is_broken_directory_link(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a dangling link without a file's suffix. It gets an error row."""
    return (
        entry.is_symlink() and not os.path.exists(entry) and not mimetypes.guess_type(entry.name)[0]
    )


def _walk_directory(directory: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Yield the sorted relative paths of the audio and the shards below `directory`."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a link back up
        return
    with os.scandir(directory) as scan:
        entries = sorted((e for e in scan if not e.name.startswith(".")), key=lambda e: e.name)
    names = [(entry.name.rpartition(".")[0], get_suffix(entry.name)) for entry in entries]
    audio_stems = {stem for stem, suffix in names if suffix in addresses.AUDIO_SUFFIXES}
    for entry, (stem, suffix) in zip(entries, names, strict=True):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # a link may loop
            yield from _walk_directory(
                entry.path, f"{prefix}{entry.name}/", ancestors | {real_path}
            )
        elif suffix in addresses.VIDEO_SUFFIXES and stem in audio_stems:
            continue  # its sound is beside it
        elif (
            suffix in addresses.MEDIA_SUFFIXES
            or addresses.is_shard(entry.name)
            or _is_broken_directory_link(entry)
        ):
            yield prefix + entry.name


def list_directory(directory: str) -> tuple[list[str], list[str]]:
    """Return the relative paths of the audio files below `directory`, and the paths of its shards.

    Hidden files are skipped, and so is a Parquet file without audio, such as a result table.
    """
    files, shards = [], []
    for name in _walk_directory(directory, "", frozenset()):
        if not addresses.is_shard(name):
            files.append(name)
        elif get_suffix(name) != ".parquet" or not is_parquet_manifest(join_path(directory, name)):
            shards.append(join_path(directory, name))
    return files, shards


def contains_audio(shard: str) -> bool:
    """Return whether `shard` has audio, or is too damaged to tell."""
    if get_suffix(shard) in (".zip", ".parquet"):
        index = scan_container(shard)
        is_audio = bool if get_suffix(shard) == ".parquet" else addresses.is_audio_address
        return any(map(is_audio, index.locations)) or index.error is not None
    try:
        with tarfile.open(shard) as archive:  # which is inflated only up to its first audio
            return any(addresses.is_audio_address(entry.name) for entry in archive)
    except Exception:  # each decompressor has its own
        return True


def expand_pattern(pattern: str) -> list[str]:
    """Return the shards that the braces or wildcards in `pattern` stand for.

    A shard that braces name may be missing.
    """
    import bracex

    try:
        names = bracex.expand(pattern, keep_escapes=True, limit=MAX_SHARD_COUNT)
    except bracex.ExpansionLimitException as error:
        message = (
            f"{pattern} stands for over {MAX_SHARD_COUNT:,} shards: score them in several runs"
        )
        raise ValueError(message) from error
    paths = [path for n in names for path in (sorted(glob.glob(n)) if glob.has_magic(n) else [n])]
    if not any(map(os.path.lexists, paths)):
        raise FileNotFoundError(f"no such file or directory: {pattern}")
    return list(dict.fromkeys(paths))


def reject_suffix_layout(directory: str, files: Sequence[str], sources: Sequence[str]) -> None:
    """Raise if `files` has estimates such as NAME_s1.wav beside a mixture NAME.wav."""
    stems, suffixes = set(map(remove_extension, files)), collections.defaultdict(list)
    for stem in sorted(stems):
        mixture, _, suffix = stem.replace("-", "_").replace(".", "_").rpartition("_")
        suffixes[stem[: len(mixture)]].append(suffix)
    for mixture in sorted(stems.intersection(suffixes)):
        if len(suffixes[mixture]) >= len(sources) or set(suffixes[mixture]) & set(sources):
            raise ValueError(
                f"{directory} has the layout NAME_SOURCE beside NAME, such as {mixture} with the "
                f"suffix {suffixes[mixture][0]}. For {format_option('sources')}, put the estimates "
                f"in the subdirectories {', '.join(sources)}, each under its mixture's name"
            )


def list_source_files(directory: str, sources: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return each mixture's files by relative path, from a subdirectory for each of `sources`."""
    files_by_directory = {}
    for path in (join_path(directory, source) for source in sources):
        files = list_directory(path)[0] if os.path.isdir(path) else []
        files_by_directory[path] = {remove_extension(name): name for name in files}
        if duplicates := sorted({*files} - {*files_by_directory[path].values()}):
            raise ValueError(f"{path} has {duplicates[0]} in more than one format: keep only one")
    mixtures = collections.ChainMap(*files_by_directory.values())
    return {
        name: tuple(join_path(p, files.get(stem, name)) for p, files in files_by_directory.items())
        for stem, name in sorted(mixtures.items())
    }
