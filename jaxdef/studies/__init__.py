"""The experiments behind each command. Each returns `Results`, and writes only stages."""
