"""What an aggregate must satisfy, whatever the rule."""
