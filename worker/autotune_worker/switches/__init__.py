"""Each module here applies one switch to a model, inside a rank. `training/recipe.py` puts them in order."""
