"""Small tars for the tests of the tar reader and the shard cache."""

import io
import random
import tarfile


def tar_bytes(members, mode="w", **options):
    """A tar of `{name: content}`. A `TarInfo` in place of the content is added as it is."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode, **options) as archive:
        for name, content in members.items():
            if isinstance(content, tarfile.TarInfo):
                archive.addfile(content.replace(name=name))
            else:
                header = tarfile.TarInfo(name)
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def overwrite_header(data, start, place, value):
    """Change some bytes of the header at an offset of a `bytearray`, and mend its checksum."""
    data[start + place : start + place + len(value)] = value
    data[start + 148 : start + 156] = (
        b"%06o\0 " % tarfile.calc_chksums(data[start : start + 512])[0]
    )


def content_of(shard, member):
    return random.Random(f"{shard} {member}").randbytes(2000)


def write_shards(folder, count, mode="w"):
    """Write `0.tar`, `1.tar`... with the members `0.bin` to `6.bin`. Return the size of one."""
    folder.mkdir(exist_ok=True)
    for shard in range(count):
        members = {f"{member}.bin": content_of(shard, member) for member in range(7)}
        size = (folder / f"{shard}.tar").write_bytes(tar_bytes(members, mode))
    return size
