"""Variables and Optimizers whose arrays live on the parameter servers."""
