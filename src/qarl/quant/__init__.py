"""Number formats, and how weights are rounded to them."""
