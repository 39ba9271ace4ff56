"""Tests of the real commands and real workers."""
