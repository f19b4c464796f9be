"""What a trace took for granted, as checks that later calls must pass."""
