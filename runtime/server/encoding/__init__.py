"""Audio turned into the bytes that a client asked for, as it is made."""
