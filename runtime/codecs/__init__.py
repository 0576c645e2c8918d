"""Codes to audio, and clips to codes."""
