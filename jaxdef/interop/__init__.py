"""Users' own models and saved defenses."""
