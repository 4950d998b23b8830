"""Simulated poisoning attacks."""
