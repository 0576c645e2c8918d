"""The text front end: from a text as people write it to the chunks that a model speaks. And tokenizers."""
