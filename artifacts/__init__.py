"""The bundle format: manifest, keys, store and compatibility."""
