"""What the HTTP routes share: reading a body, and answering with speech."""
