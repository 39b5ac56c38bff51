"""Starts programs: in the place of this one, or behind limits that the kernel enforces.

| Module | Job |
|---|---|
| `child`, `channel` | the one way to start a child, hear its messages, bound it and end it |
| `calls` | calls a function in such a child |
| `supervisor` | starts an engine, and reads its events |
| `script` | runs a user's script as `python` would |
| `bootstrap`, `startup` | reach every Python process of a command, through its environment |
| `succession` | replaces this process's program, for `run` |
| `shelter`, `guest` | run a user's code a second time: the parent's side, and the child's |
| `barrier` | confines a process tree, and answers the system calls that it holds back |
| `file_gate`, `network_gate`, `permit` | decide what it may write, and who may use the network |
| `refusals` | records what it has refused, to explain the script's error |
| `shadow_files` | redirects what the barrier would refuse, so that a script goes on |
| `download_caches`, `triton_cache` | keep the caches of libraries working behind it |
| `patching`, `when_imported` | wrap a library's function for a while, or once it is imported |
| `seccomp`, `notifications`, `syscalls`, `libc`, `host_memory` | the interfaces of the kernel |
"""
