"""Starts the process of one round. The shelter must be in place before torch is imported."""

from badbatch.processes import guest


def main() -> None:
    guest.end_with_parent()
    guest.settle_in()  # a library that is imported earlier would keep Python's own `open`
    from badbatch.live.scanning import script_round

    script_round.main()
