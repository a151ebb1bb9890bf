"""Documents whose entities are given by offsets, as annotation tools export them."""
