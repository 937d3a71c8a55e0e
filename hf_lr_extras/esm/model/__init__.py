"""The encoder, which maps a packed batch to hidden states. It knows no task and no file of sequences."""
