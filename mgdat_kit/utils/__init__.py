"""General utilities: errors, files, locking, devices, distributed training and prefetching."""
