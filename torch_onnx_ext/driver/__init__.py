"""One call from start to end: its arguments, its state, and what it returns."""
