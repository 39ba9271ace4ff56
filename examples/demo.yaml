# A small Llama on two CPU ranks. `make demo` runs it where there is no GPU.
name: demo
model:
  preset: small
training:
  seq_len: 128
  global_batch: 16
hardware:
  device: cpu
  devices_per_node: 2
search:
  max_trials: 10
  max_minutes: 3
