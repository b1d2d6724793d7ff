"""The ways in which a stored file goes bad."""

import os

WAYS = ("flipped", "cut", "empty", "missing")


def damage(file, way):
    content = bytearray(file.read_bytes())
    file.unlink()
    if way == "flipped":
        content = content or bytearray(1)
        content[len(content) // 3] ^= 1
        file.write_bytes(content)
    elif way != "missing":
        file.write_bytes(content[: len(content) // 3] if way == "cut" else b"")


def rot(file):
    """Zeroes the file as a failing disk would, which leaves its date."""
    before = file.stat()
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
