"""Code that every package uses: types, errors, the console, paths and run folders. Importing it loads no torch."""
