"""Build a standard `transformers` tokenizer from a vocabulary, word vectors or training text."""
