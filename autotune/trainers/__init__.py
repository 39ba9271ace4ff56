"""Reads the files that users train with, and writes a config in the forms that their trainers load."""
