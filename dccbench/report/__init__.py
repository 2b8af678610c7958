"""Records turned into tables."""
