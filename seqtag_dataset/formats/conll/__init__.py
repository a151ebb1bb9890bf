"""Read and write CoNLL-style files, which have one word on each line."""
