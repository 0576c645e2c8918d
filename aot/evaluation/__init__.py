"""How a bundle sounds: speak some texts, transcribe them, and compare with a baseline."""
