"""torch. Each feature that the table names has a file of that name."""
