"""Estimates memory and step time, by arithmetic on the probe's facts."""
