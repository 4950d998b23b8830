"""The backend for verifying key holders, who do the computing. See docs/security/threshold.md."""
