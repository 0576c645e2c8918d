"""Where a build's programs are to run: devices that are here, GPUs that are only named, and what each must have."""
