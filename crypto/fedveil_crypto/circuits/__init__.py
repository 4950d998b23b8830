"""What the server computes on admitted ciphertexts."""
