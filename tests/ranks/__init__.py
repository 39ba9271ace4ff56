"""Tests that start real rank processes through the rig, with no server."""
