"""Which runs may be averaged or compared, and what their differences show."""
