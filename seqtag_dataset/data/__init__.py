"""Load, convert, mix and split corpora as Hugging Face datasets."""
