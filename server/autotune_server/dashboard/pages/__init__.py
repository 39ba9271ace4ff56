"""Each module here serves the routes of one page."""
