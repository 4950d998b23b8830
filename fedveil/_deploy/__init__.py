"""A federation on separate machines: kits, and the parties that use them. See docs/how-to/deploy.md."""
