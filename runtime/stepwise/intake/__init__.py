"""From what a caller passes to the jobs of the stepwise loop."""
