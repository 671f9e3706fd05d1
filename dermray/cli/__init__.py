"""The commands, a file for each stage. Each imports its stage only when it is called."""
