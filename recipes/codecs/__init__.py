"""A recipe for each codec, chosen by its `model_type`."""
