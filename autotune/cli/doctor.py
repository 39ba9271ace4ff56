"""`autotune doctor` says what this environment can tune, and what stands in the way."""

import json

from autotune.cli import display
from autotune.cli.options import AsJson
from autotune.local.probe import ask_worker


def doctor(as_json: AsJson = False) -> None:
    """Show what this environment can tune, and how to get what it lacks."""
    checks = ask_worker("doctor", None)
    if as_json:
        print(json.dumps({"checks": checks}, indent=2))
        return
    display.table(("Part", "Name", "Found"), ((each["topic"], each["name"], each["found"] or "no") for each in checks))
    for each in (each for each in checks if not each["found"]):
        display.say(f"Without {each['name']}: no {each['rules_out']}. {each['fix']}.", "yellow")
