"""The corpus and tokenizer checks of `seqtag check`. They return findings, and print nothing."""
