"""Takes jobs from the queue, and runs the compiler on each in a child process."""
