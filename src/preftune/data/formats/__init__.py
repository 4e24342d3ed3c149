"""Rows to records: column names, layouts and messages."""
