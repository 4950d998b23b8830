"""CKKS under a key that several holders share, with proofs. docs/security/threshold.md is its specification.

This package has what any party may know. A holder's secret is in `fedveil_crypto.keyholder.verifying`.
"""
