"""A loaded bundle behind OpenAI's and Cartesia's speech APIs."""
