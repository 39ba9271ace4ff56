"""Tests that need a card."""
