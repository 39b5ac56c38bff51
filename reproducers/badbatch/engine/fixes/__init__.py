"""Proposes fixes for common kinds of fault. The audit tries each before it is offered.

To add one, write a function of a `Fault` in the file of its subject, and list it in that file's
`PROPOSERS`. A run cannot show what the user meant, so a fix that rests on that begins with "If".
"""
