"""Damage that keeps a file's size and header."""


def zero_second_half(path):
    content = path.read_bytes()
    middle = len(content) // 2
    assert any(content[middle:])
    path.write_bytes(content[:middle].ljust(len(content), b"\0"))
