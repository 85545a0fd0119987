"""torchdiffeq's three functions."""
