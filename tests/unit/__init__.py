"""Tests that start no server and no rank process."""
