"""Chooses a job's next trial from its facts and the trials so far."""
