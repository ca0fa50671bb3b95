"""One attack on many images: the step, the lanes, the scheduler, `perturb` and the judge."""
