"""Changes a model in ways that no flag can. Users' scripts and trials call the same functions, which import torch."""
