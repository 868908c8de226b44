"""Signal processing that the measures share. Each function takes one signal, not a batch."""
