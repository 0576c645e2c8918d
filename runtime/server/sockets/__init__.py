"""What the WebSocket protocols share: a socket's limits, and speech for text that arrives in pieces."""
