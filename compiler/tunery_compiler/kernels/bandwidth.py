"""What a typical core fetches from each level of memory. For estimates only."""

L2_BYTES_PER_CYCLE = 24
L3_BYTES_PER_CYCLE = 16
MEMORY_BYTES_PER_CYCLE = 5
