"""`badbatch token`: creates, lists and revokes tokens, directly in the service's database."""

import argparse
from datetime import datetime, timezone

from badbatch.cli.parser import Commands, add_command
from badbatch.cli.service import add_data_flag, open_tokens

_EXAMPLES = """\
examples:
  badbatch token create ada
  badbatch token create --worker gpu-box
  badbatch token list --data /srv/badbatch
  badbatch token revoke ada
"""


def add_commands(commands: Commands) -> None:
    token = add_command(
        commands,
        "token",
        help="create, list or revoke a service's tokens",
        description="Manage a service's tokens. Give it the --data and BADBATCH_DATABASE_URL of "
        "`serve`. A change applies at once.",
        examples=_EXAMPLES,
    )
    actions = token.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add_action(name: str, help: str) -> argparse.ArgumentParser:
        description = f"{help.capitalize()}."
        return add_command(actions, name, help=help, description=description, examples=_EXAMPLES)

    create = add_action("create", "make a token, and print it this once")
    create.add_argument("--worker", action="store_true", help="for a worker, not a user")
    show = add_action("list", "show each token's name, role and date")
    revoke = add_action("revoke", "end a token and its owner's shared links, and keep their jobs")
    for action in (create, revoke):
        action.add_argument("name", metavar="NAME", help="whose token it is")
    for action, handler in ((create, _create), (show, _list), (revoke, _revoke)):
        add_data_flag(action)
        action.set_defaults(handler=handler)


def _create(arguments: argparse.Namespace) -> int:
    tokens = open_tokens(arguments.data, create=True)
    print(tokens.create(arguments.name, "worker" if arguments.worker else "user"))
    return 0


def _list(arguments: argparse.Namespace) -> int:
    owners = open_tokens(arguments.data).owners()
    width = max((len(owner.name) for owner in owners), default=0)
    for owner in owners:
        created = datetime.fromtimestamp(owner.created_at, timezone.utc)
        print(f"{owner.name:{width}}  {owner.role:6}  {created:%Y-%m-%dT%H:%MZ}")
    return 0


def _revoke(arguments: argparse.Namespace) -> int:
    open_tokens(arguments.data).revoke(arguments.name)
    return 0
