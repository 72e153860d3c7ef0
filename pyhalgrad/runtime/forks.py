"""The lock that keeps threads, and forks, out of each other's compiling."""

# Hooks run before a fork in the reverse of the order in which they were added. These two modules'
# hooks take locks that an import or a generator may need, so they must run after ours has waited.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading

# IR nodes are interned in tables that all threads share, so one thread builds IR at a time.
# A fork waits for it, so the child inherits no half-made table, worker's pipe or work folder.
# Hold it also to import a module on first use: a child would wait for ever for a half-done import.
compiler_lock = threading.RLock()
os.register_at_fork(
    before=compiler_lock.acquire,
    after_in_parent=compiler_lock.release,
    after_in_child=compiler_lock._at_fork_reinit,  # type: ignore[attr-defined]
)
