"""`SeqTagTrainer`, and the training run behind `train_tagger` and `seqtag train`."""
