"""The database: its connections, its tables, and its rows as domain objects."""
