"""The options of a run, and their YAML."""
