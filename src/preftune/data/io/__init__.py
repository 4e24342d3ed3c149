"""Bytes to rows: finding the files, and reading JSON, CSV, Parquet and Arrow."""
