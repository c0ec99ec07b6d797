"""The description of a security check for tests/e2e/test_security_mutations.py."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Guard:
    """A security check, a mutation that disables it, and the tests that must detect the mutation.

    Attributes:
        name: A unique test id.
        module: The dotted name of the module that contains the check.
        original: A source fragment that occurs exactly once in the module.
        replacement: The text that replaces `original`.
        tests: pytest node ids, at least one of which must fail with the mutation.
    """

    name: str
    module: str
    original: str
    replacement: str
    tests: tuple[str, ...]
