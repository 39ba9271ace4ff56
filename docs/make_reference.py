"""Prints reference.md from the job's and the knobs' own fields: python docs/make_reference.py > docs/reference.md"""

import json

from autotune.jobs.parse import SECTIONS
from autotune.knobs import Config
from autotune.spec.presets import PRESETS

print("# Job fields and knobs\n\n<!-- Written by make_reference.py. Edit the fields' docstrings, not this file. -->\n")
print("A job is YAML or JSON. Unknown keys are refused. [Writing a job](jobs.md) covers spellings and units.\n")
print("## Fields\n\n| Field | Default | Meaning |\n|---|---|---|")
for path, section in SECTIONS.items():
    for name, field in section.model_fields.items():
        if field.description:
            plain = isinstance(field.default, str | int | float | tuple)
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`" if plain else ""
            print(f"| `{f'{path}.{name}'.lstrip('.')}` | {default} | {' '.join(field.description.split())} |")
print(f"\nPresets: {', '.join(f'`{name}`' for name in PRESETS)}.\n")
print("## Knobs\n\nThese are the keys of `search.space` and of a trial's `config`. Sizes count elements.")
print("A config holds only the knobs that act at its engine and stage.\n\n| Knob | Meaning |\n|---|---|")
for name, field in Config.model_fields.items():
    print(f"| `{name}` | {field.description} |")
