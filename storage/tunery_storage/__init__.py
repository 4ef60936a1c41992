"""What the service keeps: blobs by content, and a database of everything else."""
