"""What the user is told: reports, statistics and warnings."""
