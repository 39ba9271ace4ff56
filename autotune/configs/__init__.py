"""Tools for reading, checking and rewriting config files, whichever library they are for."""
