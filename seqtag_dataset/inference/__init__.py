"""`Tagger` and its predictors, and saving, loading and evaluating a tagger."""
