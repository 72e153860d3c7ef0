"""What CMake runs: it compiles the built-in filters, and users' modules, ahead of time."""
