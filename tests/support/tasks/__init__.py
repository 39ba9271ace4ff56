"""Functions that tests run inside rank processes."""
