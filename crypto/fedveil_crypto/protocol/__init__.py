"""The steps that keep a party from cheating or learning too much."""
