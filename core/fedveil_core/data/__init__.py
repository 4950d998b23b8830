"""Data sets, public feature maps and their split among the parties.

scikit-learn is imported where it is used: it takes over a second, and a party on its own rows never needs it.
"""
