"""OpenAI's speech API over a loaded bundle."""
