"""Executors that run jobs in other processes."""
