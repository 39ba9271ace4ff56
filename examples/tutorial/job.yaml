name: tutorial
model:
  hf: model                    # a folder with a config.json, or a hub id
training:
  seq_len: 64
  global_batch: 16             # samples in one optimizer step, on all ranks together
hardware:
  device: cpu
  devices_per_node: 2
search:
  max_trials: 3
baseline:                      # what you run today
  file: ds_config.json
  config: {micro_batch: 2}
