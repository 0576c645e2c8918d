"""OmniVoice's rules for text, lengths and audio."""
