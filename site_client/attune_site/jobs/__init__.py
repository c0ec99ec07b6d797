"""Job state, request handling and execution."""
