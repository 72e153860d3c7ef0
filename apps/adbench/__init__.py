"""ADBench's four objectives as float64 Halide pipelines, differentiated by pyhalgrad.

They are defined in Srajer, Kukelova and Fitzgibbon, arXiv:1807.10129. Each module has a `Problem`,
`read` for ADBench's input files, and `differentiate`, which gives the objective and its derivative.
"""
