"""Runs any attack against any defense, and alone judges the outcome."""
