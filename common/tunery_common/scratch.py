from tunery.scratch import scratch_folder as scratch_folder
from tunery.scratch import sweep as sweep
