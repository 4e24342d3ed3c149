"""What every part uses: types, errors, the console, paths and the run folder. Importing it loads no torch."""
