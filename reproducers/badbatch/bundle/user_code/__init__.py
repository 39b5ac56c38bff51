"""Makes the user's code importable, and takes from their script only what a bundle needs.

A script cannot be imported, since that would run its training. `slicer` selects the statements
that some names need. `live_values` guides it when a bundle is saved, and `setup_statements` when
only the script's text is at hand. `main_module` then runs the selection as `__main__`.
"""
