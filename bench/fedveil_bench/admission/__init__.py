"""Experiments on admission: whether forged uploads get through, and what the checks cost."""
