"""RAdam (Liu et al., arXiv 1908.03265): one readable update and a thin kernel for each device."""
