"""Other programs that qarl works with."""
