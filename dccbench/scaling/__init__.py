"""Time, memory and MACs of each mixer as the token count grows."""
