"""Running compiled programs: buffers, loading, the kernel cache and threads."""
