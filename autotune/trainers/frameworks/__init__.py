"""Reads and writes the training files of the frameworks that are built on Trainer, one module for each."""
