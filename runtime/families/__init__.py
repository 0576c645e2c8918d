"""What each model family needs around its loop: its prompts, and its rules for text and audio."""
