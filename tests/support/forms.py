"""The job form's inputs."""

SMALLEST = {"model.preset": "gpt2", "training.seq_len": "128", "training.global_batch": "32"}
