"""Reading the files: text, records and tokens."""
