"""Says how a job's ranks are laid out."""

from typing import NamedTuple


class ParallelDims(NamedTuple):
    """The ranks form a mesh of replicate x shard x context x tensor."""

    replicate: int = 1
    """This many groups each hold a whole copy of the training state."""
    shard: int = 1
    """This many ranks divide one copy among themselves."""
    context: int = 1
    tensor: int = 1

    @property
    def data_parallel(self) -> int:
        """Return the number of ranks that train on different samples, and so share the global batch."""
        return self.replicate * self.shard

    @property
    def world(self) -> int:
        return self.data_parallel * self.context * self.tensor

    def data_rank(self, rank: int) -> int:
        """Return which share of the global batch this rank trains on."""
        return rank // (self.context * self.tensor)
