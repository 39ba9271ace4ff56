"""Observes and times the steps of a launch trial, whichever trainer takes them."""
