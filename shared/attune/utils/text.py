"""Text for terminals and logs."""


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `1 scan` or `2 scans`. Pass `plural` if it is not `noun` with an `s`."""
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"


def escape_control_characters(value: object) -> str:
    """Return `str(value)` with each non-printable character except newline as a backslash escape."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(value))
