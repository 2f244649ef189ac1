"""What a parameter server holds, and the writes that change it. Knows nothing of the network."""
