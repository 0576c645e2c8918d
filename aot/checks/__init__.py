"""Compiled programs held to their eager definitions on fixed inputs."""
