"""Local training without differential privacy."""
