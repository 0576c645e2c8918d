"""A file for each API. They only translate."""
