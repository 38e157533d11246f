"""The broker, which answers the system calls that the filter cannot decide by itself.

It runs in the worker's parent, outside the confinement, and needs no privileges. It gives student
code a private loopback network, a private /dev/shm and its own processes to signal, also where
there are no namespaces and Landlock is old.

Student code can change a path or an address after the broker has read it. So the broker either
does the work itself, on its own copy of the arguments, or lets the kernel go on with a call that
is harmless whatever those arguments are.
"""
