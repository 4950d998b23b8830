"""Gets each round's uploads from the clients."""
