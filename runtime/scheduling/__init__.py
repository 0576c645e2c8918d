"""Continuous batching: requests from the queue to their output."""
