"""From a config to the parts that it names, found and checked before any weights load."""
