"""Each framework, really installed in an environment of its own. `make test-trainers` runs these."""
