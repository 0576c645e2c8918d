"""A plan on a device: loading programs, binding them to weights and state, and capturing graphs."""
