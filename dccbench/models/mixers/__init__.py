"""Token mixers, ours and users'. Each maps (B, H, W, C) to the same shape."""
