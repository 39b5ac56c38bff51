"""What every part agrees on: errors, failures, options, the request and the report."""
