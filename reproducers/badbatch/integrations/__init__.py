"""What badbatch knows of other libraries, in one file for each. None imports its library early.

A file plugs in by defining any of the names that `offers` documents.
"""
