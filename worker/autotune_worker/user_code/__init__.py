"""Runs the user's model factory or training script inside a rank."""
