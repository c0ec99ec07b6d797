from tests.support.in_process_federation import federation, study  # noqa: F401
