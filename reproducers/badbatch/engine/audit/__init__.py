"""Stage 6: checks each sentence of the report on the batch as given, which is what it is about.

The smallest batch only suggests a cause. A cut can move a limit, hide a second fault or make one.

| Module | Job |
|---|---|
| `whole` | runs the whole batch with a change, and says what became of the failure |
| `checks` | holds each kind of claim against such runs; `values` does so for bad values |
| `rows` | finds the rows that the failure needs, where no trace leads to them |
| `stage` | takes the first claim that holds, and then the first fix |
"""
