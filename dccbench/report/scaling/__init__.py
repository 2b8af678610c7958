"""What a scaling sweep's record shows."""
