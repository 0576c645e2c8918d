"""Loading and running bundles. Nothing here imports the build side."""
