"""Kaldi's archives of waveforms, whose members are named by their byte offsets."""

import io
from collections.abc import Iterator, Sequence

from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.containers.members import MemberLocation, validate_member_size


def read_members(path: str, locations: Sequence[MemberLocation]) -> Iterator[bytes]:
    with io.FileIO(path) as file:
        for location in locations:
            file.seek(location.offset)
            head = file.read(16)
            if head.startswith(b"RIFF"):
                prefix_size, size = 0, 8 + int.from_bytes(head[4:8], "little")
            elif head.startswith(b"AUDIO") and len(head) == 16:  # kaldiio's, for other formats
                prefix_size, size = 6 + head[5], int.from_bytes(head[6 : 6 + head[5]], "little")
            else:
                detail = "is not audio: its archive is damaged, or holds features"
                raise AudioError(ErrorCode.CORRUPT, detail)
            validate_member_size(size)
            file.seek(location.offset + prefix_size)
            yield file.read(size)
