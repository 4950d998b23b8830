"""Carries messages between the parties, over gRPC or within one process."""
