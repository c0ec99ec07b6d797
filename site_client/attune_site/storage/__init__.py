"""The records and files that persist a job."""
