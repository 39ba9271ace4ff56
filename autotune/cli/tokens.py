"""`autotune token` makes, lists and revokes tokens. It needs an admin's token."""

from typing import Annotated
from urllib.parse import quote

import typer

from autotune.api import connect
from autotune.cli import display
from autotune.cli.options import Server
from autotune.client import DEFAULT_SERVER

app = typer.Typer(help="Make, list and revoke tokens. Needs an admin's.", no_args_is_help=True)


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="Who owns the jobs that it submits.")],
    role: Annotated[str, typer.Option(help="admin, user or worker.")] = "user",
    server: Server = DEFAULT_SERVER,
) -> None:
    """Print a new token. It cannot be shown again."""
    issued = connect(server).request("POST", "/tokens", {"name": name, "role": role}).json()
    display.say(f"Token {issued['id']}, with the role {role}, for {name}:", error=True)
    print(issued["token"])


@app.command("list")
def list_tokens(server: Server = DEFAULT_SERVER) -> None:
    """List the tokens' ids, names and roles."""
    found = connect(server).pages("/tokens")
    rows = ((each["id"], each["name"], each["role"], "revoked" if each["revoked_at"] else "valid") for each in found)
    display.table(("Id", "Name", "Role", "State"), rows)


@app.command()
def revoke(token_id: Annotated[str, typer.Argument(metavar="ID")], server: Server = DEFAULT_SERVER) -> None:
    """Revoke a token, from its next request on."""
    connect(server).request("DELETE", f"/tokens/{quote(token_id, safe='')}")
    print("revoked")
