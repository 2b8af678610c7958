"""Planning runs, and the one loop that trains them."""
