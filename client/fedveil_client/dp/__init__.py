"""Local differential privacy: updates are noised, and paid for, before they leave the client."""
