"""Path conditions, and predicated nodes structured into If and Loop."""
