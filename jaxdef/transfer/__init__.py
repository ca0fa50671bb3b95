"""Attacks through a substitute: a network that the attacker trains and can differentiate."""
