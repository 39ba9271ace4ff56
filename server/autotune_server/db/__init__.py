"""Holds the database's connections, its tables, and its rows as domain objects."""
