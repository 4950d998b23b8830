"""Who vouches for a party or a key."""
