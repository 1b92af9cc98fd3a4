"""The recipes that `--patch` takes by name. This folder is installed as `structsurgeon.patches`."""
