"""Small tar shards, for tests and benchmarks."""

import io
import tarfile


def tar_bytes(members):
    """A tar file of (name, bytes) pairs."""
    whole = io.BytesIO()
    with tarfile.open(fileobj=whole, mode="w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return whole.getvalue()
