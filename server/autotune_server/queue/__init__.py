"""Every change of state, each as one named, guarded operation inside one write transaction.

docs/guarantees.md states what they promise together.
"""
