"""Each engine's folder holds all that is particular to it. Other code reaches it through `registry.ENGINES`."""
