"""The CKKS scheme over SEAL, with public keys only."""
