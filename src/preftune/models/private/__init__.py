"""Wrappers for the private APIs that preftune uses, a module for each library. See tests/models/test_private.py."""
