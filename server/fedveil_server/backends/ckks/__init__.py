"""The backend for encrypted updates."""
