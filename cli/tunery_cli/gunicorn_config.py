"""Settings for the gunicorn of `tunery serve`."""

# Threads, so that a long upload neither blocks other requests nor counts as a hung worker.
worker_class = "gthread"
workers = 1
threads = 16
graceful_timeout = 5
loglevel = "warning"
control_socket_disable = True
