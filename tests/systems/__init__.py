"""Other operating systems and file systems, by simulation. This imports no arrayflow, so that a model can go first."""
