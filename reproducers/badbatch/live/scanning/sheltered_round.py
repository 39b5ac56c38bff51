"""Starts the process of one round. The shelter must be in place before torch is imported."""

from badbatch.processes import guest
from badbatch.processes.calls import PICKLE
from badbatch.processes.channel import Channel


def main() -> None:
    command = Channel.to_parent(PICKLE)
    guest.end_with_parent()
    guest.settle_in()  # a library that is imported earlier would keep Python's own `open`
    from badbatch.live.scanning import script_round

    script_round.main(command)
