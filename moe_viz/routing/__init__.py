"""From router scores to choices, gates and drops."""
