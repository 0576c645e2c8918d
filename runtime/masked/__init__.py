"""The loop that fills in a block of masked frames."""
