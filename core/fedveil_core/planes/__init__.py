"""The mathematics of the two behavioural planes."""
