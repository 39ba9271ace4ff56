"""Every change of state is one named, guarded operation here, inside one write transaction.

docs/guarantees.md states what they promise together.
"""
