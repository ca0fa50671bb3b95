"""Flax linen networks behind one pure interface, `Network`."""
