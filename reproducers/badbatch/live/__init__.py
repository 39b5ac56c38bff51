"""The code that runs inside the user's own process.

The `monitor` turns torch's hooks into the events of `policy`. `capturing` and `scanning` are
policies: they listen to those events, and know no hook. `samples` ties a batch to its data set.
"""
