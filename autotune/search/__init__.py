"""From facts and a trial history to the next trial, and from a finished history to the answer."""
