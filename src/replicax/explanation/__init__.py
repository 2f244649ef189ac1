"""`rx.explain`: a step's memory and collectives, from compiling it."""
