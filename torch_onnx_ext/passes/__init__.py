"""Building, rewriting, reading and writing graphs. Nothing here imports torch."""
