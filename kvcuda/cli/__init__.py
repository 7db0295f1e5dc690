"""The `kvcuda` command, with a module for each subcommand."""
