"""One folder for the files of each other runtime."""
