"""Exporting datasets and uploading to the Hub, with dataset and model cards."""
