"""Times a finished artifact: beside its rivals, and kernel by kernel."""
