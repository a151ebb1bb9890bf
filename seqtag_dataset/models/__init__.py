"""Loading transformers models, and adapting each architecture to tagging."""
