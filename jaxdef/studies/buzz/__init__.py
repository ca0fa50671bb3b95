"""The BUZZ paper: its defenses under pure, mixed and boundary attacks, ranked by δ."""
