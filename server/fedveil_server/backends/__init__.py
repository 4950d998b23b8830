"""Implementations of `Cohort`, one for each encryption scheme."""
