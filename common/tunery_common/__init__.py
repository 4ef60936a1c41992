"""What the service, the compiler and the command share, and no client needs."""
