"""The masked loop, and what OmniVoice needs around it: text rules, settings, its codec and its audio."""
