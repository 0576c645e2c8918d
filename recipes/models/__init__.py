"""A recipe for each model family, over the toolkit in the folder above."""
