"""The syntax of `--path-pattern`."""

import re
from functools import cache

_GROUP_BY_PLACEHOLDER = {
    **dict.fromkeys(("id", "participant", "participant_id", "subject"), "id"),
    **dict.fromkeys(("session", "session_id", "visit"), "session"),
}
_WILDCARDS = {"**/": "(?:[^/]+/)*?", "**": ".*?", "*": "[^/]*?", "?": "[^/]"}


@cache
def compile_path_pattern(pattern: str) -> re.Pattern[str]:
    """Translate a path pattern to a regular expression for a scan's path relative to DATA.

    Args:
        pattern: A glob with `{id}` and optionally `{session}`. A repeated placeholder must match the same
            text. The pattern can omit the image suffix, or end at a directory that contains the scan.

    Returns:
        An expression for `fullmatch`, with the groups `id` and, if it is used, `session`.

    Raises:
        ValueError: `pattern` lacks `{id}` or has an unknown placeholder.
    """
    expression, groups = "", set()
    glob = pattern.replace("\\", "/").removeprefix("./").strip("/")
    for token in re.split(r"(\{[^{}]*\}|\*\*/?|[*?])", glob):
        if not token.startswith("{"):
            expression += _WILDCARDS.get(token) or re.escape(token)
        elif group := _GROUP_BY_PLACEHOLDER.get(token[1:-1]):
            expression += f"(?P={group})" if group in groups else f"(?P<{group}>[^/]+?)"
            groups.add(group)
        else:
            raise ValueError(f"the placeholders are {{id}} and {{session}}, got {token}")
    if "id" not in groups:
        raise ValueError(
            f"the pattern must contain {{id}}, as in {{id}}/{{session}}/*.nii.gz, got '{pattern}'"
        )
    return re.compile(rf"{expression}(?:\.(?:nii|hdr|img|mgh|mgz)(?:\.gz)?|/.*)?", re.IGNORECASE | re.DOTALL)
