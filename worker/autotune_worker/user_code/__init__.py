"""Runs the user's model factory inside a rank."""
