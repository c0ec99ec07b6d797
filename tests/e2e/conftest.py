from tests.support.in_process_federation import study  # noqa: F401
