"""What lies under a stored checkpoint: files of tensors, adapters, and the layouts of repositories."""
