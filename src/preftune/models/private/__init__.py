"""The private names that preftune uses: a module for each library. tests/models/test_private.py tries each."""
