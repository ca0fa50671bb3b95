"""The folder that a run writes: its files, its formats, and how it is updated safely."""
