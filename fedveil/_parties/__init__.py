"""Builds each party from the config."""
