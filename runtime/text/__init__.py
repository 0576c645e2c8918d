"""Tokenizers, and cutting long text."""
