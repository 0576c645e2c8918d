"""A file of requests: reading it, naming its results, and the journal that a rerun resumes from."""
