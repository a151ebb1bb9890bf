"""The inputs and outputs of `seqtag tag`: documents, streamed as passages to bound memory."""
