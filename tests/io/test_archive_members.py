"""The names, links and compression of tar and zip members."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from jaxstoi.corpus.loading import load_recordings
from jaxstoi.errors import AudioError
from jaxstoi.io.containers import access

webdataset = pytest.importorskip("webdataset")

COMPRESSORS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_tar(members):
    """Return a tar file of `members`: (name, content) pairs. A link's content is (type, target)."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (entry.type, entry.linkname), content = content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def read_contents(path):
    """Return the content of each readable member of the archive at `path`, by name."""
    index = access.scan_container(path)
    members = [access.find_member(index, name) for name in index.locations]
    members = [member for member in members if not isinstance(member, AudioError)]
    reader = access.MemberReader(members)
    contents = {member.name: reader.read_member(member) for member in members}
    return {name: content for name, content in contents.items() if isinstance(content, bytes)}


def load_metadata(names, **options):
    """Return the metadata of a tar file with members `names`, each a JSON object with its name."""
    Path("a.tar").write_bytes(build_tar((n, json.dumps({"origin": n}).encode()) for n in names))
    return load_recordings("a.tar", **options).metadata.fillna("")


@pytest.mark.parametrize("field", ["16k.flac", "44.1kHz.wav", "0.flac", "wav.data", "mic.wav.data"])
def test_key_matches_webdataset(field):
    metadata = load_metadata([f"{k}.{f}" for k in ("v1.0/001", "b") for f in (field, "json")])
    with Path("a.tar").open("rb") as file:
        files = webdataset.tariterators.tar_file_expander([{"url": "a.tar", "stream": file}])
        samples = list(webdataset.tariterators.group_by_keys(files))
    assert metadata["utterance"].tolist() == [sample["__key__"] for sample in samples]
    assert metadata["origin"].tolist() == [json.loads(s["json"])["origin"] for s in samples]


@pytest.mark.parametrize("other_stems", [[], ["c", "d", "snr2.5"]])
def test_dotted_names_get_the_metadata_with_the_same_stem(other_stems):
    stems = ["St. A part 1", "St. A part 1.old", "St. A part 2", *other_stems]
    metadata = load_metadata([f"{stem}.{field}" for stem in stems for field in ("flac", "json")])
    assert metadata["utterance"].tolist() == stems
    assert metadata["origin"].tolist() == [f"{stem}.json" for stem in stems]


def test_metadata_of_other_audio_is_not_inherited():
    names = ["Mr.A.flac", "Mr.A.json", "Mr.B.flac", "Mr.C.json", "d.flac", "d.meta.json", "e.flac"]
    assert load_metadata(names)["origin"].tolist() == ["Mr.A.json", "", "d.meta.json", ""]
    names = [f"a.{label}.{field}" for label in "xyz" for field in ("flac", "json")]
    metadata = load_metadata(names, columns={"degraded": "x", "reference": "y"})
    assert metadata["origin"].tolist() == ["a.x.json"]


@pytest.mark.parametrize("suffix", ["", ".gz", ".xz", ".bz2"])
def test_links_and_repeated_names_give_what_tar_extracts(suffix):
    content = build_tar(
        [
            ("./a.wav", b"first"),
            ("./a.json", b'{"speaker": "x"}'),
            ("b.wav", b"stale"),
            ("b.wav", b"second"),
            ("c.wav", (tarfile.LNKTYPE, "./a.wav")),
            ("c.json", (tarfile.LNKTYPE, "./a.json")),
            ("d.wav", (tarfile.SYMTYPE, "e.wav")),
            ("d.json", (tarfile.SYMTYPE, "c.json")),
            ("e.wav", (tarfile.SYMTYPE, "a.wav")),
            ("a.wav", b"third"),
        ]
    )
    Path(path := f"a.tar{suffix}").write_bytes(COMPRESSORS.get(suffix[1:], bytes)(content))
    contents = read_contents(path)
    assert [contents[f"{key}.wav"] for key in "abcde"] == b"third second first third third".split()
    assert load_recordings(path).metadata["speaker"].fillna("").tolist() == ["x", "", "x", "x", ""]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_corrupt_compressed_shard_gives_no_wrong_content(suffix):
    rng = np.random.default_rng(0)
    members = {f"{n}.wav": rng.integers(0, 16, 20000, np.uint8).tobytes() for n in range(6)}
    content, path = COMPRESSORS[suffix](build_tar(members.items())), Path(f"a.tar.{suffix}")
    for offset in np.linspace(20, len(content) - 20, 12, dtype=int):
        flipped = content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :]
        truncated = content[:offset]
        for corrupt_content in (
            flipped,
            flipped + bytes(1024),
            truncated.ljust(len(content), b"\0"),
            truncated,
        ):
            path.write_bytes(corrupt_content)
            assert access.scan_container(str(path)).error
            assert (contents := read_contents(str(path))).items() <= members.items()
    assert len(contents) >= 4 or suffix == "bz2"  # truncation destroys bzip2's only block


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_name_without_the_utf8_flag(encoding):
    placeholder = "x" * len(encoded := "josé".encode(encoding))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(f"{placeholder}.wav", b"audio")
    Path("a.zip").write_bytes(buffer.getvalue().replace(placeholder.encode(), encoded))
    assert read_contents("a.zip") == {"josé.wav": b"audio"}
