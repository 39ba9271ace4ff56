"""Builds the job form. Its inputs come from the job's own fields, so a new field needs no change here."""
