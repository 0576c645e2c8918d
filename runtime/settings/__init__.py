"""What a request may set, declared once for Python, the commands and HTTP. Nothing here imports torch."""
