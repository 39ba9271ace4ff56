"""Describes this node and guards its cards and drives. It runs in the long-lived process, without torch."""
