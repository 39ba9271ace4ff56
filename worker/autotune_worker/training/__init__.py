"""Builds a model and times its training steps. It runs inside a rank."""
