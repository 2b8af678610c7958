"""What is done with finished weights: load them, score them and read their spectrum."""
