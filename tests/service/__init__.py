"""Tests of real servers, databases and a browser, with workers that only speak the protocol."""
