"""The loop that draws one frame or token after another."""
