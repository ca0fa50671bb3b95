"""What jaxdef writes and shows: files, progress, warnings, and users' text made safe."""
