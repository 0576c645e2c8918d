"""Checkpoints turned into plain PyTorch programs and packed weights."""
