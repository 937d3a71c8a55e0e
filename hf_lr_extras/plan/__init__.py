"""What a run is (its record), and the optimizer, schedule and length that follow from that (its plan). No torch."""
