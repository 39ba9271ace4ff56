"""Each module here declares one `KNOB` that acts under every engine. `autotune.knobs` finds them all."""
