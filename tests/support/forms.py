"""The job form's inputs."""

SMALLEST = {"model.preset": "gpt2", "training.seq_len": "128", "training.global_batch": "32"}
ALL_WRONG = {
    "model.preset": "gtp2",
    "model.lora.rank": "0",
    "training.seq_len": "long",
    "training.global_batch": "7",
    "hardware.card": "{memory_gib: ",
    "hardware.nvme_path": "swap",
    "search.max_minutes": "1:30",
    "search.space.stage": "2, 7",
    "search.space.micro_batch": "128,256",
    "baseline.text": '{"zero_optimization": {"stage": 9}}',
}
"""Each is wrong by itself on two ranks, in its syntax, its type, its meaning or a rule."""
