"""Records steps under torch's profiler, and reports where their time and memory go."""
