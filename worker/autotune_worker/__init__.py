"""Runs trials on one node. Only its rank processes import transformers or DeepSpeed."""
