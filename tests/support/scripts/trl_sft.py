"""A stock TRL script. One row in a thousand is long."""

from datasets import Dataset
from trl import SFTConfig, SFTTrainer, TrlParser

(arguments,) = TrlParser((SFTConfig,)).parse_args_and_config()
rows = [{"text": "word " * (200 if number % 1000 == 999 else 2 + number % 3)} for number in range(1000)]
SFTTrainer("checkpoint", arguments, train_dataset=Dataset.from_list(rows)).train()
